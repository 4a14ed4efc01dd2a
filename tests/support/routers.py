"""Helpers for the tests of real routers."""

import shutil
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.vllm import needs_vllm

EXAMPLE = Path(__file__).parents[2] / "docs/examples/my_proxy.yaml"

needs_servers = [
    needs_vllm,
    pytest.mark.skipif(set(psutil.net_if_addrs()) != {"lo"}, reason="run it under .ci/loopback-only"),
]

SHARED_LEASE = ["completion/lease-of-another-choice", "leak/unexplained-expiry-of-a-choice"]
VLLMS_OWN = {
    "two-prompts": sorted([*SHARED_LEASE, "content/handoff-of-another-prompt"]),
    "two-choices": SHARED_LEASE,
    "six-choices-queued": sorted([*SHARED_LEASE, "content/handoff-of-another-choice"]),
    "decode-repeated": ["completion/lease-of-a-repeated-leg", "content/handoff-of-a-repeated-leg"],
}
"""What a router shows that passes everything on as it should, by case."""


def needs_program(name):
    return pytest.mark.skipif(
        not shutil.which(name, path=Path(sys.executable).parent), reason=f"needs {name}"
    )
