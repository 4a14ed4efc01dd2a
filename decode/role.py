"""What makes a worker a decode worker. It can prefill too, so a colocated worker is one with no peer."""

from cluster.engine.node import RoleParts
from decode.drafts import NgramPolicy
from decode.pull import PullConnector
from decode.push import PushReader

ROLE = RoleParts(
    NgramPolicy, lambda config: [PushReader if config.transfer.mode == "push" else PullConnector]
)
