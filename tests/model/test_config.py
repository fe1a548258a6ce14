import codecs
import json

import pytest

from mlx_minimax_m3.config import Config, SparseConfig
from mlx_minimax_m3.errors import CheckpointError
from tests.model.cases import GOLDENS, RESAVED
from tests.support.checkpoints import tiny_config


def test_a_config_resaved_by_transformers_means_the_same():
    resaved = json.loads((GOLDENS / "resaved_config.json").read_bytes())
    assert "sparse_attention_config" not in resaved["text_config"]
    config = Config.from_dict(resaved)
    assert config == Config.from_dict(tiny_config(**RESAVED))
    assert config.text.sparse == SparseConfig(
        index_heads=2, index_dim=64, block_size=5, top_k=3, local_blocks=2
    )
    assert (config.text.rotary_dim, config.text.rope_theta, config.vision.rope_theta) == (8, 12345, 77)
    assert (config.text.sparse_layers, config.text.expert_layers) == (
        (True, False, True),
        (False, True, True),
    )


@pytest.mark.parametrize(
    ("release", "sparse", "theta"), [("MiniMax-M3", 57, 5e6), ("MiniMax-M3.1-Flash", 60, 1e7)]
)
def test_the_released_configs(reference_data, release, sparse, theta):
    config = Config.read(reference_data / release)
    text = config.text
    assert (text.layers, sum(text.expert_layers), sum(text.sparse_layers)) == (60, 57, sparse)
    assert (text.rope_theta, text.rotary_dim, text.sparse.budget) == (theta, 64, 2048)
    assert (config.vision.layers, config.vision.projector_width) == (32, 6144)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be a positive whole number"),
        ({"hidden_size": "64"}, "hidden_size must be a positive whole number"),
        ({"num_attention_heads": 3}, "must divide"),
        ({"moe_layer_freq": [0, 1]}, "shorter than its 3 layers"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"partial_rotary_factor": 1.5}, "RoPE"),
        ({"partial_rotary_factor": 0.1}, "RoPE"),
        ({"use_gemma_norm": False}, "use_gemma_norm must be true"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling must be null"),
        ({"sparse_score_type": "mean"}, 'sparse_score_type must be "max"'),
        ({"sparse_block_size": -8}, "sparse_block_size"),
        ({"sparse_num_index_heads": 4}, "must divide"),
        ({"vision_config": {"patch_size": None}}, "patch_size"),
        ({"vision_config": {"num_attention_heads": 3}}, "must divide"),
    ],
    ids=str,
)
def test_a_config_that_needs_other_maths_is_refused(change, message):
    with pytest.raises(CheckpointError, match=message):
        Config.from_dict(tiny_config(**change))


def test_a_missing_key_is_named():
    raw = tiny_config()
    del raw["text_config"]["head_dim"]
    with pytest.raises(CheckpointError, match="has no 'head_dim'"):
        Config.from_dict(raw)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b'{"model_type": ', "not valid JSON"),
        (b"\xff\x00\x80", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"model_type": "llama"}', "'llama'"),
    ],
)
def test_an_unusable_file_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        Config.read(tmp_path)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = json.dumps(tiny_config(), indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert Config.read(tmp_path) == Config.from_dict(tiny_config())
