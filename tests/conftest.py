import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference_data():
    """MiniMax's configs, tensor lists, tokenizer and templates, which their licence keeps out of the project."""
    folder = os.environ.get("M3_REFERENCE_DATA")
    if not folder:
        pytest.skip("M3_REFERENCE_DATA does not name a folder of MiniMax's configs and tokenizer")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    """Keep tests away from the user's own models, history and kernel verdicts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("M3_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("M3_MODEL", raising=False)
        yield
