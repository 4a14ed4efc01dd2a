"""`hunt --base`, on changes to the example connector."""

import os
import subprocess
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

from cluster import api
from cluster.config.file import load_config
from cluster.driver.experiment import prepare
from cluster.protocol.faults import Fault
from cluster.protocol.results import Violation
from cluster.search.edits import with_requests
from cluster.search.gate.change import Change
from cluster.search.gate.judge import Judge
from cluster.search.gate.offspring import WAYS, Parent
from cluster.search.gate.trees import Trees, overlay, trees_for
from cluster.search.novelty import Moment
from cluster.search.scenarios import scenario
from cluster.search.trial import Failure, Reuse, Trial, try_scenario, with_inline_requests
from tests.support.command import kvrig, read_summary

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
SOURCE = (EXAMPLES / "my_parts.py").read_text()
LEFT = "    def left(self, seq: Sequence) -> None:\n"

KEEPS_TOO_MUCH = (
    "return min(seq.computed, len(seq.request.prompt)) // self.kv.block_size",
    "return len(seq.tokens) // self.kv.block_size if seq.finish == 'length' else 0",
)
CRASHES_ON_ABORT = (LEFT, f"{LEFT}        assert seq.finish != 'abort'\n")
CRASHES_IN_A_HELPER = (
    LEFT,
    f"    def check(self, seq):\n        assert seq.finish != 'abort'\n\n{LEFT}        self.check(seq)\n",
)
CRASHES_ON_ARRIVAL = (LEFT, f"    def arrived(self, seq):\n        assert len(seq.tokens) % 2\n\n{LEFT}")
CRASHES_AT_THE_END = (LEFT, f"{LEFT}        assert self.node.scheduler.live\n")
LEAKS_A_SOURCE = ("            self.kv.pool.release(source)\n", "")
NEVER_OFFERS = ("hit < count < len(seq.tokens)", "hit < count < 0")
NEVER_RUNS = (
    "        count = len(self.tokens)\n",
    "        count = len(self.tokens)\n" + " " * 8 + "if count < 0:\n" + " " * 12 + "count = 0\n",
)


def edited(*edits):
    source = SOURCE
    for old, new in edits:
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def write(folder, *edits):
    folder.mkdir(exist_ok=True)
    (folder / "my_parts.py").write_text(edited(*edits))
    return folder


def hunt(tmp_path, base, *options, scenarios=40, out="out"):
    path = os.pathsep.join([str(tmp_path / "change"), os.environ.get("PYTHONPATH", "")])
    done = kvrig(
        *["hunt", EXAMPLES / "my_parts.yaml", "--base", base, "--out", tmp_path / out],
        *["--scenarios", scenarios, *options],
        env=os.environ | {"PYTHONPATH": path},
    )
    return done, read_summary(tmp_path / out) if (tmp_path / out).exists() else None


def gate(tmp_path, before, after, *options, **limits):
    write(tmp_path / "change", *after)
    return hunt(tmp_path, write(tmp_path / "base", *before), *options, **limits)


def ids(summary, on_base):
    return [finding["id"] for finding in summary["findings"] if finding["on_base"] == on_base]


def test_a_new_bug_fails_with_a_repro_that_only_the_change_fails_whatever_the_jobs(tmp_path):
    done, summary = gate(tmp_path, [], [LEAKS_A_SOURCE], "--jobs", 1)
    assert done.returncode == 1 and "worse than its base" in done.stdout
    (finding,) = summary["findings"]
    assert finding["id"].startswith("leak/") and finding["replayed"] and finding["on_base"] is False
    for tree, status in ("base", 0), ("change", 1):
        path = os.pathsep.join([str(tmp_path / tree), os.environ.get("PYTHONPATH", "")])
        replay = kvrig(
            "run", tmp_path / "out/repro.yaml", cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
        )
        assert replay.returncode == status
    _, again = hunt(tmp_path, tmp_path / "base", "--jobs", 3, out="again")
    assert (again["findings"], again["coverage"]) == (summary["findings"], summary["coverage"])


def test_only_the_code_under_test_comes_from_another_environment(tmp_path):
    write(tmp_path / "change", LEAKS_A_SOURCE)
    (write(tmp_path / "site-packages") / "numpy.py").write_text("raise ImportError\n")
    config = load_config(EXAMPLES / "my_parts.yaml")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path / "change")
        with trees_for(tmp_path / "site-packages", config) as trees:
            assert [each.name for each in trees.folder.iterdir()] == ["my_parts.py"]
            assert (trees.folder / "my_parts.py").read_text() == SOURCE


def test_a_refactor_that_changes_a_crashs_id_passes(tmp_path):
    done, summary = gate(tmp_path, [CRASHES_ON_ABORT], [CRASHES_IN_A_HELPER])
    assert done.returncode == 0, done.stdout
    assert ids(summary, on_base=True) == ["crash/AssertionError-in-my_parts.check"]
    assert summary["fixed"] == [] and summary["changed_lines"] == {"total": 2, "ran": 2, "missed": []}


def test_an_earlier_crash_is_the_changes_though_the_base_crashes_in_every_scenario(tmp_path):
    done, summary = gate(tmp_path, [CRASHES_AT_THE_END], [CRASHES_AT_THE_END, CRASHES_ON_ARRIVAL])
    assert done.returncode == 1
    assert ids(summary, on_base=False) == ["crash/AssertionError-in-my_parts.arrived"]


def test_a_change_that_loses_hits_fails(tmp_path):
    done, summary = gate(tmp_path, [], [NEVER_OFFERS], scenarios=200)
    assert done.returncode == 1 and ids(summary, on_base=False) == ["reuse/less-than-the-base"]
    assert summary["findings"][0]["replayed"]


def test_a_fix_passes_and_is_named(tmp_path):
    done, summary = gate(tmp_path, [LEAKS_A_SOURCE], [])
    assert done.returncode == 0 and "Fixed by the change: [leak] leak/" in done.stdout
    assert (tmp_path / "out" / summary["fixed"][0]["repro"]).exists()


def test_a_change_none_of_whose_lines_run_is_no_pass(tmp_path):
    done, summary = gate(tmp_path, [NEVER_RUNS], [NEVER_RUNS, ("count = 0", "count = 1")], scenarios=5)
    line = edited(NEVER_RUNS).splitlines().index("            count = 0") + 1
    assert done.returncode == 3 and f"not run: my_parts.py:{line}" in done.stdout
    assert summary["changed_lines"] == {
        "total": 1,
        "ran": 0,
        "missed": [{"file": "my_parts.py", "line": line}],
    }


def test_the_base_may_be_a_git_revision(tmp_path):
    folder = write(tmp_path / "change")
    for command in "init -q", "add .", "-c user.name=a -c user.email=a@localhost commit -qm first":
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    write(folder, CRASHES_ON_ARRIVAL)
    assert hunt(tmp_path, "HEAD")[0].returncode == 1
    assert (folder / "my_parts.py").read_text() == edited(CRASHES_ON_ARRIVAL)
    done, _ = hunt(tmp_path, "no-such-branch", out="other")
    assert (
        done.returncode == 2 and "'no-such-branch' is neither a folder that holds my_parts.py" in done.stderr
    )


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (
            ("from collections", "# A comment.\nfrom collections"),
            "no Python statement of my_parts.py differs",
        ),
        (("class ShortestFirst", "class Older"), "the base cannot run: parts: cannot load"),
    ],
)
def test_trees_that_cannot_be_compared_are_no_pass(tmp_path, before, message):
    done, _ = gate(tmp_path, [before], [])
    assert done.returncode == 3 and message in " ".join((done.stderr + done.stdout).split())


def test_kvrigs_own_engine_alone_has_no_base(tmp_path):
    with pytest.raises(api.InputError, match="names no code to compare"):
        api.hunt("everything", base=tmp_path, out=tmp_path / "out")


BEFORE = """\
LIMIT = 3
def f(a, b=1):
    "Words."
    if a:
        b += 1
        a -= 1
    return g(a, b)
"""


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("g(a, b)", "g(\n        a,  # why\n        b,\n    )", []),
        ("Words.", "Other words.", []),
        ("b += 1", "b += 2", [5]),
        ("        a -= 1", "    a -= 1", [6]),
        ("        a -= 1\n", "", [5]),
        ("        b += 1\n", "", [5]),
        ("b=1", "b=2", [4]),
        ("LIMIT = 3", "import os\nLIMIT = 4", [2]),
    ],
)
def test_changed_lines_are_statements_that_differ_or_are_beside_one_that_is_gone(tmp_path, old, new, lines):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/m.py").write_text(BEFORE)
    (tmp_path / "m.py").write_text(BEFORE.replace(old, new))
    assert [target.line for target in Change(Trees(tmp_path / "base", [tmp_path / "m.py"])).targets] == lines


def test_an_overlay_never_writes_into_its_source(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    for name in "p/a.py", "p/b.py", "p/gone.py", "p/__pycache__/a.pyc", "q/c.so":
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("new")
    target.mkdir()
    overlay(source, target, {"p/a.py": b"old", "p/gone.py": None, "p/r/d.py": b"old"})
    assert [(target / name).read_text() for name in ("p/a.py", "p/b.py", "q/c.so")] == ["old", "new", "new"]
    assert not (target / "p/gone.py").exists() and not (target / "p/__pycache__/a.pyc").exists()
    assert {path.read_text() for path in source.rglob("*.*")} == {"new"}


@pytest.mark.parametrize(("call_on_base", "suspects"), [("poll", 1), ("notify", 0)])
def test_a_bug_of_the_base_is_not_blamed_when_its_fault_struck_another_call(call_on_base, suspects):
    changed, base = failing(0), failing()
    changed.struck_calls, base.struck_calls = {(0, "poll")}, {(0, call_on_base)}
    assert len(Judge(None, ["race/x"]).suspects(drawn(0), changed, base)) == suspects


def drawn(number):
    return scenario(load_config("everything"), number)


def failing(*requests):
    return Trial(failures=[Failure("race/x", Violation("race", "", request=each), []) for each in requests])


@pytest.mark.parametrize(
    ("pairs", "blamed"),
    [
        ([([0], [])], True),
        ([([0, 1], [0])], True),  # behind the base's own, and under the same id
        ([([0], []), ([0], [0]), ([], [0])], False),  # it strikes by luck, on either tree
        ([([0], []), ([], []), ([], []), ([], [])], False),
    ],
)
def test_a_failure_that_the_base_has_too_is_blamed_only_if_it_goes_one_way(pairs, blamed):
    results = iter(pairs * 12)
    judge = Judge(lambda _: tuple(failing(*each) for each in next(results)), ["race/x"])
    assert judge.is_to_blame(drawn(0), "race/x") == blamed


def reusing(tokens, expired=0):
    return Trial(reuse=Reuse(tokens), coverage=Counter({"mark.lease_expired": expired}))


@pytest.mark.parametrize(
    ("changed", "base", "name"),
    [
        (reusing(1), reusing(2), "reuse/less-than-the-base"),
        (reusing(2, expired=1), reusing(2), "leak/more-expiries-than-the-base"),
    ],
)
@pytest.mark.parametrize(
    ("worse", "better", "is_suspect"),
    [(range(7), [], True), (range(13), [20, 21], True), (range(12), [20, 21], False), ([0] * 20, [], False)],
)
def test_what_no_check_sees_must_be_worse_in_many_unrelated_scenarios(
    changed, base, name, worse, better, is_suspect
):
    judge = Judge(None, [])
    for number in better:
        judge.suspects(drawn(number), base, changed)
    found = [each.id for number in worse for each in judge.suspects(drawn(number), changed, base)]
    assert found == [name] * is_suspect


@pytest.mark.parametrize(("digest_on_base", "blamed"), [("a", True), ("b", False)])
def test_one_scenario_with_a_new_failure_is_enough_only_if_the_change_shifts_no_other(digest_on_base, blamed):
    judge = Judge(lambda _: (Trial(digest="a"), Trial(digest=digest_on_base)), [])
    assert judge.suspects(drawn(0), failing(0), failing())
    assert judge.is_to_blame(drawn(0), "race/x") == blamed
    assert judge.suspects(drawn(1), failing(0), failing()) and judge.is_to_blame(drawn(1), "race/x")


@pytest.mark.parametrize(("ended_on_base", "suspects"), [(2, 0), (9, 1)])
def test_a_known_bug_that_lies_behind_the_bases_livelock_is_not_the_changes(ended_on_base, suspects):
    changed = Trial(failures=[Failure("race/x", Violation("race", ""), [], steps=100, ended=8)])
    base = Trial(failures=[Failure("progress/livelock", Violation("progress", ""), [], 8000, ended_on_base)])
    assert len(Judge(None, ["race/x"]).suspects(drawn(0), changed, base)) == suspects


def changed_files(tmp_path, files):
    for name, texts in files.items():
        for tree, text in zip(["base", "change"], texts, strict=True):
            (tmp_path / tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / tree / name).write_text(text)
    return Change(Trees(tmp_path / "base", [tmp_path / "change/e"]), near=["e/near.py"], engine="e")


def test_a_changed_condition_that_was_never_true_gets_a_warning(tmp_path):
    change = changed_files(tmp_path, {"e/near.py": (BEFORE, BEFORE.replace("if a:", "if a > 1:"))})
    change.count({("e/near.py", 4), ("e/near.py", 7)})
    assert change.warnings() == ["a changed condition ran, but was never true: e/near.py:4"]
    change.count({("e/near.py", 4), ("e/near.py", 5)})
    assert change.warnings() == []


@pytest.mark.parametrize(
    ("padding", "near_differs", "files"),
    [
        (0, True, ["e/far.py", "e/near.py"]),
        (3_000_000, True, ["e/near.py"]),
        (3_000_000, False, ["e/far.py"]),
    ],
)
def test_a_large_change_is_followed_only_in_the_code_that_handles_kv(tmp_path, padding, near_differs, files):
    after = BEFORE.replace("b += 1", "b += 2")
    near = after if near_differs else f"{BEFORE}# A comment."
    change = changed_files(
        tmp_path, {"e/near.py": (BEFORE, near), "e/far.py": (BEFORE, after + "#" * padding)}
    )
    assert list(change.files) == files
    assert bool(change.warnings()) == change.may_matter_anywhere == (files == ["e/near.py"])


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_aim_makes_scenarios_that_run_and_keeps_what_the_hunt_may_not_vary(way):
    for vary in "[workload,faults,timing,pool,layout,groups,policies]", "[workload,timing,pool]":
        base = with_inline_requests(prepare(load_config("everything", [f"search.vary={vary}"])))
        parents = [
            Parent(scenario(base, n), Moment(5, None), Fault(kind="abort", when="decode"), base, 99)
            for n in range(40, 44)
        ]
        children = [WAYS[way].make(each, Random(0)) for each in parents]
        assert [try_scenario(each).finding for each in children] == [None] * 4
        if "faults" in vary:
            assert children != [each.config for each in parents]
        else:
            assert {(each.faults, each.workers) for each in children} == {(base.faults, base.workers)}


@pytest.mark.parametrize(("needs", "requests", "faults"), [(1, 1, 0), (2, 3, 0), (4, 3, 1)])
def test_a_suspect_is_judged_on_the_plainest_scenario_that_is_worse_too(needs, requests, faults):
    def pair(config):
        is_enough = len(config.workload.requests) + len(config.faults) >= needs
        return failing(*[0] * is_enough), failing()

    config = replace(
        with_requests(drawn(0), drawn(0).workload.requests[:3]), faults=(Fault(kind="abort", request=2),)
    )
    plainest = Judge(pair, []).plainest(config, failing(1).failures[0])
    assert (len(plainest.workload.requests), len(plainest.faults)) == (requests, faults)
