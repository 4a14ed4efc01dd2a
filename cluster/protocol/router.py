"""The `router` section of a config: a real router, which `docs/routers.md` describes."""

from typing import Annotated, Any

from msgspec import Meta, field

from cluster.protocol.workload import Section

UrlPath = Annotated[str, Meta(pattern=r"^/[!-~]*$")]


class Registration(Section, frozen=True, kw_only=True):
    """What is posted to the router for each worker."""

    path: UrlPath
    body: dict[str, Any]


class RealRouter(Section, frozen=True, kw_only=True):
    command: Annotated[tuple[str | int | float, ...], Meta(min_length=1)]
    ready: UrlPath | None = None  # it answers 200 once the router is ready
    register: Registration | None = None
    worker: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None  # a module, for `vllm serve`
    env: dict[str, str] = field(default_factory=dict)  # of the router, and of such workers
    cases: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None  # unset: all of them
    known: tuple[str, ...] = ()  # the ids of findings that do not fail the run
    patience_s: Annotated[float, Meta(ge=1, le=3600)] = 60
    isolate: bool = True  # run in a network namespace that has only loopback
