"""The usual reasons why a hunt does not draw one of an engine's options."""

ADDRESS = "kvrig gives each worker its addresses"
HARDWARE = "it tunes hardware or a library, which the stand-ins do not model"
TIMEOUT = "it is a time limit, and a hunt varies those through `transfer.lease_s` and the speeds"
PARALLELISM = "it needs a kind of parallelism that kvrig does not run here"
OWN_CODE = "it names a user's own code"
FOLDER = "kvrig gives each scenario a fresh folder"
