"""Builds experiments from files that a test writes, and results that a test spells out."""

import json
from collections import Counter
from pathlib import Path

import pytest
import tokenizers

from cluster.config.file import with_values
from cluster.driver.experiment import prepare
from cluster.protocol.config import Config
from cluster.protocol.results import RequestRecord, RunResult
from tests.support.model_configs import SMALL_LLAMA

MS = 1_000_000


def public_data(name):
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs the public file {name}, which the repository does not hold")
    return str(path)


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


def write_reasoning_model(folder):
    """It has no weights. Each ASCII character is a token, and its template shows an assistant's reasoning."""
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(128)}, []))
    letters.save(str(folder / "tokenizer.json"))
    write(folder, "config.json", json.dumps(SMALL_LLAMA | {"max_position_embeddings": 8192}))
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.reasoning_content %}<t>{{ m.reasoning_content }}</t>"
        "{% endif %}{{ m.content }}{% endfor %}[assistant]{{ opening }}"
    )
    write(folder, "chat_template.jinja", template)
    return str(folder)


def experiment(workload=None, **settings):
    """A simulated one. `engine__blocks=8` sets `engine.blocks`."""
    values = {key.replace("__", "."): value for key, value in settings.items()}
    return prepare(with_values(Config(), {"runtime": "sim", "workload": workload} | values))


def record(index, arrival_ms, token_ms, status="finished", **fields):
    return RequestRecord(
        request=index,
        index=index,
        pass_number=0,
        prompt_tokens=10,
        arrival_ns=arrival_ms * MS,
        status=status,
        token_ns=[time * MS for time in token_ms],
        end_ns=max([arrival_ms, *token_ms]) * MS,
        **{"tokens": [65] * len(token_ms)} | fields,
    )


def result(records=(), **fields):
    return RunResult(
        records=list(records), **{"violations": [], "faults": [], "counters": Counter()} | fields
    )
