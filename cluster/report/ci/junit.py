"""Writes test cases as JUnit XML."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from cluster.report.ci.cases import Case
from cluster.report.terminal import printable


def junit_xml(title: str, cases: Sequence[Case], wall_s: float) -> bytes:
    """XML has no way to hold most control characters, so they are spelled out."""
    results, title = Counter(case.result for case in cases), printable(title)
    totals = {
        "name": title,
        "tests": str(len(cases)),
        "failures": str(results["failure"]),
        "errors": str(results["error"]),
        "skipped": str(results["skipped"]),
        "time": f"{wall_s:.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals)
    for number, case in enumerate(cases):
        time = "0" if number else totals["time"]
        test = SubElement(suite, "testcase", classname=title, name=printable(case.name), time=time)
        if case.result == "passed":
            SubElement(test, "system-out").text = printable(f"{case.message}\n{case.details}".strip())
        else:
            SubElement(test, case.result, message=printable(case.message)).text = printable(case.details)
    indent(root)
    document: bytes = tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"
