import pytest

from cluster.standins.world import World
from cluster.subjects.standins import replaced


@pytest.fixture
def world():
    replaced.install()
    world = World()
    yield world
    world.close()
