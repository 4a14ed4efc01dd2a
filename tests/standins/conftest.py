import pytest

from cluster.standins.install import install_standins
from cluster.standins.world import World


@pytest.fixture
def world():
    install_standins()
    world = World()
    yield world
    world.close()
