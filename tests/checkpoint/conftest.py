from functools import cache

import pytest

from tests.support.formats import write_pack


@pytest.fixture(scope="session")
def pack(tmp_path_factory):
    """A format's checkpoint and its plain twin, shared between tests: copy before changing."""
    return cache(lambda name: write_pack(tmp_path_factory.mktemp(name), name))
