"""The two ways in which a stand-in fails."""


class EngineFault(Exception):
    """The real thing would fail here too, so it is the fault of the code under test."""


class SimulatorError(Exception):
    """The stand-ins cannot go on. That shows nothing about the code under test."""
