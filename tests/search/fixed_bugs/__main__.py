"""Puts bugs that vLLM has fixed back into 0.36, one at a time, and hunts that connector with no hint.

python -m tests.search.fixed_bugs [NAME ...]

A bug is found by the first scenario that fails, and passes on vLLM as it is installed. Wrong KV also counts
if the installed one gets past it, to a hang or a leak. The scenarios that fail on both are kept too.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import yaml

from cluster.config.file import dump_config, load_config
from cluster.driver.experiment import prepare
from cluster.search import runner
from cluster.search.gate.other_process import OtherProcess
from cluster.search.hunt import Search
from cluster.search.sources import home_of
from cluster.search.trial import with_inline_requests
from cluster.search.warm_up import warm_up
from tests.support.trees import edited_tree

SCENARIOS = 500
AT_ONCE, AT_THE_END = ("content/", "zeroing/", "race/"), ("progress/", "leak/")
FILES = [yaml.safe_load(file.read_text()) for file in sorted(Path(__file__).parent.glob("*.yaml"))]
BUGS = {each["name"]: each | {"seed": seed} for bugs in FILES for seed, each in enumerate(bugs)}


def hunt(name, folder):
    """In a process that imports the changed tree."""
    given = load_config(BUGS[name]["config"], [f"seed={BUGS[name]['seed']}", *BUGS[name].get("set", ())])
    base = with_inline_requests(prepare(given))
    warm_up(base)
    with (
        closing(OtherProcess(given, Path(os.environ["INSTALLED"]))) as unchanged,
        Search().planner(base) as planner,
        closing(runner.trials(planner, SCENARIOS, 1, None)) as trials,
    ):
        for number, (config, trial) in enumerate(trials, 1):
            if trial.finding in (None, BUGS[name].get("uncovers")):
                continue
            without = unchanged.try_alone(config).finding
            found = not without or (trial.finding.startswith(AT_ONCE) and without.startswith(AT_THE_END))
            stem = "repro" if found else f"anyway-{number}"
            (folder / f"{stem}.yaml").write_text(dump_config(config, False))
            (folder / f"{stem}.txt").write_text("\n".join([trial.finding, *trial.story]))
            if found:
                installed = f"as installed: {without or 'no finding'}"
                return f"{trial.finding} in scenario {number} ({installed}): {trial.violation.message}"
    return f"missed in {SCENARIOS} scenarios"


if __name__ == "__main__":
    if folder := os.environ.get("TREES"):
        print(f"{sys.argv[1]}: {hunt(sys.argv[1], Path(folder))}; see {folder}", flush=True)
    else:
        for name in sys.argv[1:] or BUGS:
            folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
            edits = [(each["file"], each["old"], each["new"]) for each in BUGS[name]["edits"]]
            path = [str(edited_tree("vllm", edits, folder)), *sys.path]
            environment = os.environ | {
                "TREES": str(folder),
                "INSTALLED": str(home_of("vllm").parent),
                "PYTHONPATH": os.pathsep.join(path),
            }
            subprocess.run([sys.executable, "-m", __package__, name], env=environment, check=True)
