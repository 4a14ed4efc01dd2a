"""A real router under test, before real vLLM API servers. `docs/routers.md` describes it."""
