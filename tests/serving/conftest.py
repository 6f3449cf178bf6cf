import socket
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]

    return find


@pytest.fixture(scope="session")
def photos(scenes):
    return [Path(one.image) for one in scenes.examples("test")]
