"""Draws who sends a scenario's requests: their cache salts, adapters and priorities."""

from random import Random

from msgspec.structs import replace

from cluster.protocol.config import Config
from cluster.search.edits import requests_of, with_requests
from cluster.subjects.registry import subject_for

# A salt and an adapter share their names, since a key that joins the two must still tell them apart.
_VALUES = {"cache_salt": (None, "a", "b"), "adapter": (None, "a", "b"), "priority": (0, 1, 2)}
_SHARE = 0.12  # of the scenarios, for each key. Tenants share no KV, so more would cost the others their hits


def draw_tenants(config: Config, rng: Random) -> Config:
    keys = [key for key in subject_for(config).tenant_keys if rng.random() < _SHARE]
    requests = [
        replace(request, **{key: rng.choice(_VALUES[key]) for key in keys}) for request in requests_of(config)
    ]
    return with_requests(config, requests)
