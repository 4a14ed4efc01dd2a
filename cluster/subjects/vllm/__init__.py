"""vLLM's scheduler as a subject. Everything that kvrig knows of vLLM is in this folder."""

from cluster.subjects.vllm.orders import Load, Store

__all__ = ["Load", "Store"]
