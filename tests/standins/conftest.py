import pytest

from cluster.standins.install import NETWORK, PYTHON
from cluster.standins.world import World


@pytest.fixture(autouse=True)
def installed():
    """Not the libraries, whose stand-ins would hide the real ones from other tests in this process."""
    for install in *PYTHON, *NETWORK:
        install()


@pytest.fixture
def world():
    world = World()
    yield world
    world.close()
