import mlx.core as mx
import pytest

from tests.support.emulation import kernels_running


@pytest.fixture(autouse=True)
def _seed():
    mx.random.seed(0)


@pytest.fixture
def ran():
    """Switches every kernel on, and counts their launches."""
    with kernels_running() as launches:
        yield launches
