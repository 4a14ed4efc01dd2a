"""Simulated runs, for tests that ask what kvrig predicts."""

import json

from cluster.report.summary import summarize
from cluster.runtime.launch import launch
from tests.support.inputs import experiment, write


def model_folder(folder, raw):
    write(folder, "config.json", json.dumps(raw))
    return str(folder)


def requests(count=1, prompt=160, output=2, **more):
    return {"synthetic": {"requests": count, "prompt_tokens": prompt, "output_tokens": output, **more}}


def summary(workload=None, **settings):
    run = experiment(workload or requests(), **{"checks": False} | settings)
    return summarize(run, launch(run), wall_s=0)


def trace_file(folder, rows):
    """Each row is a time in seconds, and the tokens of a prompt and an output."""
    lines = [",".join(map(str, row)) for row in rows]
    return write(folder, "trace.csv", "\n".join(["arrived_at,num_prefill_tokens,num_decode_tokens", *lines]))
