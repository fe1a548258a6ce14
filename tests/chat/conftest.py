import pytest

from tests.support.chats import make_processor


@pytest.fixture(scope="session")
def processor(tmp_path_factory):
    """The demo's tokenizer and template, with the real checkpoints' picture sizes."""
    return make_processor(tmp_path_factory.mktemp("processor"))


@pytest.fixture(scope="session", params=["MiniMax-M3", "MiniMax-M3.1-Flash", "MiniMax-M3.1-Flash-alt"])
def release(request):
    return request.param


@pytest.fixture(scope="session")
def real(release, reference_data, tmp_path_factory):
    """MiniMax's tokenizer under each of its three templates."""
    return make_processor(
        tmp_path_factory.mktemp(release),
        vocab_size=200_064,
        tokenizer=reference_data / "chat/tokenizer/tokenizer.json",
        template=reference_data / "chat" / release / "chat_template.jinja",
    )
