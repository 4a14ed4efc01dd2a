"""What the catalogue says of a bug."""

from typing import ClassVar

from cluster.protocol.results import Check


class Bug:
    """Mixed into a subclass that overrides one decision of a part. Its docstring says what the mistake is."""

    name: ClassVar[str]
    check: ClassVar[Check]  # that its shipped scenario fails
    source: ClassVar[str]
