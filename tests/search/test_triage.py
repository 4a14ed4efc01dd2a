"""A finding's id, severity and title, the shipped finding that it looks like, and what a hunt goes past."""

from pathlib import Path
from typing import get_args

import pytest
from msgspec.structs import replace

from cluster import api
from cluster.config.file import load_config
from cluster.driver.experiment import prepare_model
from cluster.driver.kv_owner import with_kv_owner
from cluster.findings import pages
from cluster.findings.ids import covers, full_id
from cluster.findings.severity import security_advice, severity_of
from cluster.findings.shipped import looks_like, shipped_findings
from cluster.findings.title import title_of
from cluster.protocol import tags
from cluster.protocol.errors import InputError
from cluster.protocol.faults import Fault, FaultKind
from cluster.protocol.results import Check, Finding, RequestRecord, Violation
from cluster.protocol.workload import WorkItem
from cluster.report.findings import save_findings, write_hunt
from cluster.report.opening import opening
from cluster.report.summary import verdict
from cluster.search import hunt
from cluster.search.known import read_known
from cluster.search.trial import Trial, try_scenario
from cluster.search.wording import fault_in_words
from cluster.subjects.vllm.subject import VllmSubject

DOCS = Path(__file__).parents[2] / "docs"
SHIPPED = {each.name: each for engine in pages.ENGINES for each in shipped_findings(engine)}
NIXL, MOONCAKE, BOTH, SLOW_READ = (
    replace(SHIPPED[f"vllm-{name}"].repro, fails=None)
    for name in ("two-prompts", "mooncake-retry", "load-over-store", "moriio-slow-read")
)
LEAK, CRASH = Violation("leak", "blocks are held"), Violation("crash", "it died")
NEVER_FIRES = Fault(kind="abort", when="preempted", request=0)
WRONG, OTHERS = Violation("content", "found zeros", 1, block=1), Violation("content", "x", 1, kv_of=0)


def as_found(name, shrunk=True, **changes):
    _, repro, fails = SHIPPED[name]
    violation = Violation(fails.finding.partition("/")[0], fails.message_has)
    return Finding(fails.finding, 0, replace(repro, **changes), violation, [], shrunk=shrunk)


class Scripted(hunt.Search):
    """Its scenarios end as it is told, so no engine is needed."""

    def __init__(self, failures):
        self.failures = failures

    def trials(self, planner, limit, jobs, end):
        for config, name, violation in self.failures:
            fired = tuple((n, 0) for n, fault in enumerate(config.faults) if fault is not NEVER_FIRES)
            yield config, Trial(violation=violation, finding=name, fired=fired)

    def refine(self, finding, deadline, save):
        pass


@pytest.fixture
def hunted(monkeypatch, tmp_path):
    monkeypatch.setattr(VllmSubject, "version", lambda self, config: "0.36.0")

    def run(*failures, **options):
        """Three scenarios pass for each that fails."""
        base = load_config("demo", ["runtime=sim"])
        experiment = prepare_model(base)
        found = hunt.hunt(
            base,
            None,
            keep_going=True,
            search=Scripted([*failures, *[(base, None, None)] * 3 * len(failures)]),
            on_finding=lambda so_far, finding: save_findings(tmp_path, experiment, so_far, 0),
            **options,
        )
        return write_hunt(tmp_path, experiment, found, 0)

    return run


def listed(summary, *keys):
    return [tuple(finding[key] for key in keys) for finding in summary["findings"]]


@pytest.mark.parametrize("engine", pages.ENGINES)
def test_the_page_of_findings_is_current(engine):
    """If not, run `python -m cluster.findings.pages docs`."""
    page = (DOCS / f"{engine}-findings.md").read_text("utf-8")
    assert page == pages.page_for(engine, DOCS)
    assert [each.name for each in shipped_findings(engine) if f"`{each.name}` (" not in page] == []


def test_each_shipped_finding_is_described_and_looks_like_itself():
    for name, (_, _, fails) in SHIPPED.items():
        assert fails.title and fails.severity and fails.needs and fails.cause, name
        assert getattr(looks_like(as_found(name), fails.releases[-1]), "name", None) == name


def test_a_bug_that_returns_after_its_fix_is_new_and_an_open_one_stays_open():
    assert looks_like(as_found("vllm-zero-before-store"), "0.36.0") is None
    assert looks_like(as_found("vllm-zero-before-store"), "0.37.0.dev1") is None
    assert looks_like(as_found("vllm-two-prompts"), "0.37.0.dev1").name == "vllm-two-prompts"


def test_the_same_id_is_new_on_another_connector_or_without_what_the_bug_needs():
    assert looks_like(as_found("vllm-two-prompts", vllm=MOONCAKE.vllm), "0.36.0") is None
    assert looks_like(as_found("vllm-window-hole", groups=None), "0.36.0") is None


@pytest.mark.parametrize("more", [{"faults": (Fault(kind="abort"),)}, {"offload": BOTH.offload}])
def test_a_shrunk_finding_that_needs_more_than_the_shipped_one_is_new(more):
    assert looks_like(as_found("vllm-window-hole", **more), "0.36.0") is None
    assert looks_like(as_found("vllm-window-hole", shrunk=False, **more), "0.36.0")


def test_an_id_names_its_connectors_and_covers_scenarios_that_have_them():
    assert full_id("leak/blocks", BOTH) == "leak/blocks@NixlConnector+OffloadingConnector"
    assert full_id("leak/blocks", load_config("demo")) == "leak/blocks"
    assert covers("leak/blocks@NixlConnector", "leak/blocks", BOTH)
    assert covers("leak/blocks", "leak/blocks", MOONCAKE)
    assert not covers("leak/blocks@NixlConnector", "leak/blocks", MOONCAKE)
    assert not covers(full_id("leak/blocks", BOTH), "leak/blocks", NIXL)


def test_one_symptom_on_two_connectors_is_two_findings_and_knowing_one_hides_no_other(hunted):
    failures = [(each, "leak/blocks", LEAK) for each in (NIXL, BOTH, MOONCAKE)]
    assert listed(hunted(*failures, known=["leak/blocks@NixlConnector"]), "id", "known", "scenarios") == [
        ("leak/blocks@MooncakeConnector", False, 1),
        ("leak/blocks@NixlConnector", True, 2),
    ]
    summary = hunted(*failures, known=["leak/blocks"])
    assert summary["ok"] and not any("not seen" in warning for warning in summary["warnings"])


def test_the_worst_finding_comes_first_and_has_the_first_repro(hunted, tmp_path):
    summary = hunted((NIXL, "leak/a", LEAK), (BOTH, "crash/b", CRASH), (MOONCAKE, "content/c", OTHERS))
    assert listed(summary, "severity", "repro") == [
        ("other-request-kv", "repro.yaml"),
        ("crash", "repro-2.yaml"),
        ("leak", "repro-3.yaml"),
    ]
    assert [each["check"] for each in summary["violations"]] == ["content", "crash", "leak"]
    assert [load_config(tmp_path / f"repro{end}.yaml") for end in ("", "-2", "-3")] == [MOONCAKE, BOTH, NIXL]
    story = (tmp_path / "story.txt").read_text()
    assert story.startswith("[other-request-kv] MooncakeConnector: a request reads another request's KV")
    assert "New: " in story and "vllm/security/advisories/new" in story


def test_a_milder_finding_is_counted_and_hides_no_worse_one_with_its_id(hunted, tmp_path):
    mild, severe = (NIXL, "content/c", LEAK), (NIXL, "content/c", OTHERS)
    summary = hunted(mild, mild, severity="other-request-kv")
    assert summary["ok"] and listed(summary, "below_severity", "scenarios") == [(True, 2)]
    assert read_known(tmp_path, NIXL)[0] == frozenset()
    summary = hunted(mild, severe, severity="other-request-kv")
    assert not summary["ok"] and listed(summary, "below_severity") == [(False,), (True,)]


def test_wrong_kv_is_never_too_mild(hunted):
    assert not hunted((NIXL, "content/c", WRONG), severity="other-request-kv")["ok"]


def test_only_a_documented_limit_passes_by_its_match(hunted):
    name = SHIPPED["vllm-moriio-slow-read"].fails.finding
    limit = SLOW_READ, name, Violation("crash", "RDMA transfer timed out after 30s")
    summary = hunted(limit)
    assert summary["ok"] and listed(summary, "documented_limit", "matches") == [
        (True, "vllm-moriio-slow-read")
    ]
    assert "only limits that the engine documents" in verdict(summary)
    assert not hunted((replace(SLOW_READ, faults=(NEVER_FIRES,)), *limit[1:]))["ok"]
    assert not hunted(limit, (SLOW_READ, name, CRASH))["ok"]
    assert not hunted((replace(SLOW_READ, faults=()), *limit[1:]))["ok"]
    summary = hunted((NIXL, "content/handoff-of-another-prompt", OTHERS))
    assert not summary["ok"] and "Looks like vllm-two-prompts: " in opening(summary["findings"][0])[1]


def test_a_match_names_the_patch_that_cures_it_under_whichever_name(hunted):
    summary = hunted((SHIPPED["vllm-heartbeat-assumed"].repro, "content/loaded-after-lease-ended", OTHERS))
    (line,) = [line for line in opening(summary["findings"][0]) if "Patch: " in line]
    assert line.endswith("vllm-retry-released-handoff.patch")


def test_an_unknown_severity_is_refused(tmp_path):
    with pytest.raises(InputError, match="wrong-kv"):
        api.hunt("everything", out=tmp_path, severity="bad")


def test_only_a_prefix_that_another_request_has_is_its_kv():
    items = [WorkItem(prompt=prompt, max_tokens=2) for prompt in ((1, 2), (1, 5))]
    records = [
        RequestRecord(request=n, index=n, pass_number=0, prompt_tokens=2, arrival_ns=0, tokens=[7])
        for n in range(2)
    ]

    def owner(*tokens):
        tags.extend_stamps(stamps := [], tokens)
        return with_kv_owner(replace(WRONG, tag=stamps[-1] | tags.group_bits(0)), records, items).kv_of

    assert [owner(1, 2), owner(1, 2, 7)] == [0, 0]
    assert [owner(1), owner(1, 5, 7), owner(1, 5, 8)] == [None] * 3  # shared, its own output, and a draft


@pytest.mark.parametrize(
    ("bug", "severity"),
    [
        ("free-live-on-send-completion", "other-request-kv"),
        ("free-before-step-ends", "other-request-kv"),
        ("free-on-abort-mid-load", "wrong-kv"),  # both loads are of one request
        ("push-wrong-end", "wrong-kv"),  # its own KV, of another position
        ("zero-by-token-range", "wrong-kv"),
        ("early-window-trim", "wrong-kv"),
        ("assert-on-stray-completion", "crash"),
        ("completion-sent-once", "hang"),
        ("lookup-pin-leak", "leak"),
    ],
)
def test_severity_follows_what_the_run_shows(bug, severity):
    assert severity_of(try_scenario(load_config(bug)).violation) == severity


def test_a_title_has_the_connector_and_the_trigger():
    assert title_of(NIXL, OTHERS) == (
        "NixlConnector: a request reads another request's KV, with several prompts in one call (no fault)"
    )
    assert title_of(MOONCAKE, CRASH) == "MooncakeConnector: the engine crashes, after a proxy's retry"
    assert not security_advice(NIXL, WRONG) and not security_advice(load_config("demo"), OTHERS)


def test_shrinking_keeps_what_makes_a_finding_severe():
    def attempt(config, deadline):
        violation = OTHERS if len(config.workload.requests) > 1 else WRONG
        return Trial(violation=violation, finding="content/c")

    config = load_config("free-live-on-send-completion")
    finding = Finding("content/c", 0, config, OTHERS, [])
    hunt.shrink_finding(finding, attempt(config, None), None, lambda: None, attempt, trials=100)
    assert finding.repro != config and len(finding.repro.workload.requests) == 2


def test_shrinking_never_swaps_a_connector():
    nixl = "sglang.args.all={disaggregation_transfer_backend: nixl}"
    config = load_config("sglang-window-slot-never-sent", [nixl])
    trial, finding = Trial(violation=WRONG, finding="content/c"), Finding("content/c", 0, config, WRONG, [])

    def attempt(config, deadline):
        return Trial() if config.workers.colocated else trial

    hunt.shrink_finding(finding, trial, None, lambda: None, attempt, trials=300)
    assert finding.repro.sglang != config.sglang
    assert covers(full_id(finding.id, finding.repro), finding.id, config)


def test_a_repros_own_title_is_one_line_and_only_for_its_own_finding():
    _, repro, fails = SHIPPED["vllm-moriio-stop-token"]
    assert title_of(replace(repro, fails=replace(fails, title="x\n::error::y")), OTHERS) == "x ::error::y"
    assert title_of(repro, WRONG) != fails.title
    assert title_of(replace(repro, workload=NIXL.workload), OTHERS) != fails.title


def test_every_check_and_fault_has_words():
    assert len({title_of(NIXL, Violation(check, "")) for check in get_args(Check)}) == len(get_args(Check))
    faults = [Fault(kind=kind) for kind in get_args(FaultKind)]
    assert len({title_of(replace(NIXL, faults=(fault,)), CRASH) for fault in faults}) == len(faults)
    assert len({fault_in_words(NIXL, fault) for fault in faults}) == len(faults)


def test_a_gate_that_passes_over_a_finding_does_not_say_that_nothing_is_worse():
    passed = {"violations": [], "scenarios": 9, "changed_lines": {}}
    assert "nothing is worse" in verdict(passed | {"findings": [{"on_base": True, "below_severity": True}]})
    assert "as severe" in verdict(passed | {"findings": [{"on_base": False, "below_severity": True}]})
