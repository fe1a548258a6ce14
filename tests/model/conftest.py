import json

import pytest

from mlx_minimax_m3.checkpoint.load import load_model
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Load the random model that `write_checkpoint` makes with these arguments, once for each set of them."""
    models = {}

    def load(**arguments):
        key = json.dumps(arguments, sort_keys=True)
        if key not in models:
            models[key] = load_model(write_checkpoint(tmp_path_factory.mktemp("model"), **arguments))
        return models[key]

    return load
