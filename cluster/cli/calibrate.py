"""`kvrig calibrate`."""

from cluster.cli.common import AddressOption, ConfigArgument, OutOption, SetOption, finish, progress_bar


def calibrate(
    config: ConfigArgument, overrides: SetOption = None, out: OutOption = None, address: AddressOption = None
) -> None:
    """Time the config's model on its live workers, and write a cost profile for the simulator."""
    from cluster import api

    with progress_bar("requests") as on_progress:
        outcome = api.calibrate(config, overrides or (), out=out, address=address, on_progress=on_progress)
    finish(outcome.folder, outcome.summary)
