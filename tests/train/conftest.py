import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The model of the goldens: a dense layer, then two sparse ones with experts."""
    return write_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), num_hidden_layers=2, num_local_experts=4)
