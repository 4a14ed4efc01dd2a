"""Brings the data of a stored config up to today's format."""

from typing import Any


def migrated(data: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had a modelled vLLM worker, as its default. Its `error` and `duplicate` faults broke the
    connector contract, which a fault of format 2 does only when asked. Its proxy was a careful one."""
    section = data["vllm"] if isinstance(data.get("vllm"), dict) else {}
    is_format_1 = data.get("version") in (1, "1")
    worker = section.get("worker", "modelled" if is_format_1 else "real")
    if worker in ("modelled", "real"):  # any other value is a mistake, which the schema names
        section.pop("worker", None)
    section.pop("model_runner", None)
    was_modelled = (worker, data.get("subject"), data.get("runtime")) == ("modelled", "vllm", "sim")
    for fault in data["faults"] if was_modelled and isinstance(data.get("faults"), list) else ():
        if isinstance(fault, dict) and (fault.get("kind"), fault.get("target", "completion")) in (
            ("error", "completion"),
            ("duplicate", "completion"),
        ):
            fault.setdefault("breaks_contract", True)
    if is_format_1 and data.get("subject") == "vllm":
        data.setdefault("proxy", {"like": "careful"})
    return data | {"version": 2} if is_format_1 else data
