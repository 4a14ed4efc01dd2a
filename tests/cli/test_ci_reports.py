"""What `run` and `hunt` tell CI: JUnit XML, and GitHub's annotations and step summary."""

import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from cluster import api
from cluster.cli.app import app
from cluster.cli.ci import CiReports
from cluster.plugin import Router
from cluster.protocol.errors import InputError
from tests.support.command import read_summary

NASTY = "<b>&]]>\x00\x1b[31m\ud800\uffff 100%0A\r\n\n::error::x </pre> [a](b) **c**"
SMALL = ["--set", "runtime=sim", "--set", "workload={synthetic: {requests: 2}}", "--set", "faults=[]"]
BUG = ["everything", "--set", "bugs=[zero-by-token-range]"]


class Raises(Router):
    def choose(self, prompt, up):
        raise ValueError(NASTY)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)


@pytest.fixture
def on_github(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "step.md"))
    (tmp_path / "python/pkg").mkdir(parents=True)
    (tmp_path / "python/pkg/a,b.py").touch()
    subprocess.run("git init -q && git add python", shell=True, check=True)
    return tmp_path / "step.md"


def command(*arguments, junit="reports/junit.xml"):
    return CliRunner().invoke(app, [*arguments, "--junit", junit])


def results(path="reports/junit.xml"):
    suite = ElementTree.parse(path).find("testsuite")
    found = {case.get("name"): case[0] for case in suite}
    for total, tag in ("failures", "failure"), ("errors", "error"), ("skipped", "skipped"):
        assert int(suite.get(total)) == len(suite.findall(f"*/{tag}"))
    return found


def tags(path="reports/junit.xml"):
    return {name: result.tag for name, result in results(path).items()}


def test_a_pass_is_one_passing_case_even_inside_the_run_folder():
    done = command("run", "demo", *SMALL, "--out", "run", junit="run/ci/junit.xml")
    assert done.exit_code == 0 and "::" not in done.output
    assert tags("run/ci/junit.xml") == {"verdict": "system-out"}


def test_a_new_finding_fails_and_a_known_one_is_skipped_in_a_hunt_that_is_no_pass(tmp_path):
    assert command("hunt", *BUG, "--out", "first").exit_code == 1
    (finding,) = read_summary(tmp_path / "first")["findings"]
    assert tags() == {"verdict": "failure", finding["id"]: "failure"}
    assert finding["story"][-1] in results()[finding["id"]].text

    same = ["first/repro.yaml", "--set", "search.vary=[]", "--scenarios", "2"]
    assert command("hunt", *same, "--known", "first").exit_code == 3
    assert tags() == {"verdict": "error", finding["id"]: "skipped"}
    assert "tested nothing new" in results()["verdict"].get("message")


def test_bad_input_replaces_an_earlier_pass():
    assert command("run", "demo", *SMALL).exit_code == 0
    assert isinstance(command("run", "no-such-config").exception, InputError)
    assert tags() == {"verdict": "error"} and "no such file" in results()["verdict"].get("message")


def test_a_command_that_is_killed_leaves_an_error(tmp_path):
    with CiReports("kvrig run", tmp_path / "junit.xml", None):
        assert "killed" in results("junit.xml")["verdict"].get("message")


def test_a_file_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    assert "--junit: cannot write ." in str(command("run", "demo", *SMALL, junit=".").exception)
    assert not (tmp_path / "runs").exists()


def test_a_users_text_stays_text_in_every_report(on_github):
    done = command("hunt", "demo", *SMALL, "--set", f"parts=['{__name__}:Raises']")
    assert done.exit_code == 1
    spelled = "<b>&]]>\\x00\\x1b[31m\\ud800\\uffff 100%0A\\r\n\n::error::x </pre> [a](b) **c**"
    assert spelled in list(results().values())[1].get("message")
    annotation = done.output.splitlines()[-1]
    assert annotation.startswith("::error title=") and "100%250A\\r%0A%0A::error::x" in annotation
    page = ElementTree.fromstring(
        f"<p>{MarkdownIt().render(on_github.read_text()).replace(' open>', '>')}</p>"
    )
    assert spelled in page.find("details/pre").text and not page.findall(".//a")


def test_a_crash_with_no_stack_is_annotated_where_its_message_says(on_github, capsys):
    summary = api.run("zero-by-token-range").summary
    summary["violations"][0] |= {"message": "decode-0 died: KeyError at a,b.py:6 in f: 1", "history": []}
    CiReports("t", None, None).write(summary)
    assert ",file=python/pkg/a%2Cb.py,line=6::FAILED" in capsys.readouterr().out


def test_annotations_point_at_the_crash_and_at_changed_lines_that_never_ran(on_github, capsys):
    summary = api.hunt(BUG[0], BUG[2:]).summary
    summary["violations"][0]["history"] = ["pkg/a,b.py:3 in f", "pkg/a,b.py:7 in g", "other/c.py:9 in h"]
    missed = [{"file": "pkg/a,b.py", "line": line} for line in (11, 12, 20)]
    summary["changed_lines"] = {"total": 5, "ran": 2, "missed": missed}
    summary["findings"].append(summary["findings"][0] | {"id": "leak/old", "cause": "x", "on_base": True})
    CiReports("t", None, None).write(summary)
    assert [line.split("::")[1] for line in capsys.readouterr().out.splitlines()] == [
        f"error title=t%3A {summary['findings'][0]['id']},file=python/pkg/a%2Cb.py,line=7",
        "warning title=t,file=python/pkg/a%2Cb.py,line=11,endLine=12",
        "warning title=t,file=python/pkg/a%2Cb.py,line=20,endLine=20",
    ]
    assert all(text in on_github.read_text() for text in ("2 of 5 ran", "b.py:11, 12, 20", "on the base too"))
