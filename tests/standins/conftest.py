import pytest
from cluster.subjects.standins import replaced

from cluster.standins.world import World


@pytest.fixture
def world():
    replaced.install()
    world = World()
    yield world
    world.close()
