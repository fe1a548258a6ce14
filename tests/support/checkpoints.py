"""Tiny random checkpoints in the layout of MiniMax's BF16 release."""

import json
import shutil
import zlib
from pathlib import Path

import mlx.core as mx
import numpy as np

DEMO = Path(__file__).parents[2] / "mlx_minimax_m3" / "demo"
PROCESSOR_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "chat_template.jinja",
)
MARKERS = {
    token["content"]: token["id"]
    for token in json.loads((DEMO / "tokenizer.json").read_bytes())["added_tokens"]
}
SHARDS = 3
# The release keeps these in FP32, whatever the other tensors are.
_ALWAYS_FP32 = ("block_sparse_moe.gate.weight", "e_score_correction_bias", "patch_embedding.weight")


def tiny_config(*, style="M3", dense_layers=1, vision_config=None, **overrides):
    """A config.json of three layers whose block budget is 32 tokens.

    In the style "M3" the first `dense_layers` have a dense MLP and full attention; in "M3.1" every layer's
    attention is sparse. `overrides` are keys of the release's text_config or, when they start with
    `sparse_`, of its sparse_attention_config. `vision_config` holds changes to the tower.
    """
    layers = overrides.get("num_hidden_layers", 3)
    head_dim = overrides.get("head_dim", 32)
    later = [int(layer >= dense_layers) for layer in range(layers)]
    sparse = {
        "use_sparse_attention": True,
        "sparse_index_dim": head_dim,
        "sparse_num_index_heads": overrides.get("num_key_value_heads", 2),
        "sparse_topk_blocks": 4,
        "sparse_block_size": 8,
        "sparse_score_type": "max",
        "sparse_init_block": 0,
        "sparse_local_block": 1,
        "sparse_attention_freq": {"M3": later, "M3.1": [1] * layers}[style],
    } | {key: value for key, value in overrides.items() if key.startswith("sparse_")}
    sparse["sparse_disable_index_value"] = sparse["sparse_attention_freq"]
    text = {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "vocab_size": 512,
        "hidden_size": 64,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head_dim,
        "rotary_dim": int(head_dim * overrides.get("partial_rotary_factor", 0.5)),
        "partial_rotary_factor": 0.5,
        "rope_theta": {"M3": 5_000_000, "M3.1": 10_000_000}[style],
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "use_gemma_norm": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_head",
        "attention_output_gate": False,
        "tie_word_embeddings": False,
        "hidden_act": "swigluoai",
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "dense_intermediate_size": 128,
        "intermediate_size": 64,
        "shared_intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "routed_scaling_factor": 2.0,
        "moe_layer_freq": later,
        "sparse_attention_config": sparse,
    } | {key: value for key, value in overrides.items() if not key.startswith("sparse_")}
    compression = {
        "image_token_compression_method": "patch_merge",
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    vision = {
        "model_type": "clip_vision_model",
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "intermediate_size": 128,
        "patch_size": 14,
        "image_size": 672,
        "num_channels": 3,
        "projection_dim": text["hidden_size"],
        "position_embedding_type": "rope",
        "rope_mode": "3d",
        "rope_theta": 10000.0,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "img_token_compression_config": compression,
        "vision_segment_max_frames": 4,
    } | (vision_config or {})
    return {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        "text_config": text,
        "vision_config": vision,
        "img_token_compression_config": compression,
        "image_token_index": MARKERS["]<]image[>["],
        "video_token_index": MARKERS["]<]video[>["],
        "multimodal_projector_bias": True,
        "projector_hidden_act": "gelu",
        "projector_hidden_size": text["hidden_size"],
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "torch_dtype": "float32",
    }


def tensor_shapes(config):
    """The release's name and the shape of every tensor that `config` describes."""
    return _text_shapes(config["text_config"]) | (_vision_shapes(config) if "vision_config" in config else {})


def random_weights(config, seed=0):
    """FP32 NumPy tensors. Each has a random stream of its own, so one part's shape changes no other part."""
    return {name: _random(name, shape, seed) for name, shape in tensor_shapes(config).items()}


def write_checkpoint(folder, *, seed=0, dtype="float32", vision=True, **overrides):
    """Write a random model with the demo's tokenizer and template. `overrides` are `tiny_config`'s."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(**overrides) | {"torch_dtype": dtype}
    if not vision:
        del config["vision_config"]
    tensors = {
        name: mx.array(value).astype(mx.float32 if name.endswith(_ALWAYS_FP32) else getattr(mx, dtype))
        for name, value in random_weights(config, seed).items()
    }
    # Shards are cut by count, so that, as in the release, a layer's experts can span two files.
    files = {
        name: f"model-{index * SHARDS // len(tensors) + 1:05}-of-{SHARDS:05}.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        shard = {name: value for name, value in tensors.items() if files[name] == file}
        mx.save_safetensors(str(folder / file), shard, {"format": "pt"})
    index = {"metadata": {"total_size": sum(value.nbytes for value in tensors.values())}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name in PROCESSOR_FILES:
        shutil.copyfile(DEMO / name, folder / name)
    return folder


def _random(name, shape, seed):
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, dtype=np.float32)
    if len(shape) == 1:
        # The tower's layer norms scale by w; the text model's norms scale by 1 + w.
        return 0.1 * values + (name.startswith("vision_tower") and name.endswith("weight"))
    if "embed_tokens" in name:
        return values
    # A wide head separates the logits; quiet branches keep rounding errors from growing layer by layer.
    gain = 3.0 if "lm_head" in name else 0.5 if name.endswith(("down_proj.weight", "w2.weight")) else 1.0
    return values * (gain / values[0].size ** 0.5)


def _text_shapes(text):
    hidden, head, experts = text["hidden_size"], text["head_dim"], text["num_local_experts"]
    queries, keys = text["num_attention_heads"] * head, text["num_key_value_heads"] * head
    sparse = text["sparse_attention_config"]
    index = sparse["sparse_index_dim"]

    def mlp(prefix, width, names=("gate_proj", "up_proj", "down_proj")):
        sizes = [(width, hidden), (width, hidden), (hidden, width)]
        return {f"{prefix}.{name}": size for name, size in zip(names, sizes, strict=True)}

    shapes = {"language_model.model.embed_tokens.weight": (text["vocab_size"], hidden)}
    for layer in range(text["num_hidden_layers"]):
        prefix = f"language_model.model.layers.{layer}"
        modules = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "self_attn.q_norm": (head,),
            "self_attn.k_norm": (head,),
        }
        if sparse["sparse_attention_freq"][layer]:
            modules |= {
                "self_attn.index_q_proj": (sparse["sparse_num_index_heads"] * index, hidden),
                "self_attn.index_k_proj": (index, hidden),
                "self_attn.index_q_norm": (index,),
                "self_attn.index_k_norm": (index,),
            }
        if text["moe_layer_freq"][layer]:
            shapes[f"{prefix}.block_sparse_moe.e_score_correction_bias"] = (experts,)
            modules["block_sparse_moe.gate"] = (experts, hidden)
            modules |= mlp("block_sparse_moe.shared_experts", text["shared_intermediate_size"])
            for expert in range(experts):
                modules |= mlp(
                    f"block_sparse_moe.experts.{expert}", text["intermediate_size"], ("w1", "w3", "w2")
                )
        else:
            modules |= mlp("mlp", text["dense_intermediate_size"])
        shapes |= {f"{prefix}.{name}.weight": shape for name, shape in modules.items()}
    return shapes | {
        "language_model.model.norm.weight": (hidden,),
        "language_model.lm_head.weight": (text["vocab_size"], hidden),
    }


def _vision_shapes(config):
    vision, tower = config["vision_config"], "vision_tower.vision_model"
    width, mlp, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    hidden, projector = config["text_config"]["hidden_size"], config["projector_hidden_size"]
    modules = {f"{tower}.pre_layrnorm": (width,)}
    for layer in range(vision["num_hidden_layers"]):
        prefix = f"{tower}.encoder.layers.{layer}"
        modules |= {f"{prefix}.layer_norm{number}": (width,) for number in (1, 2)}
        modules |= {f"{prefix}.self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
        modules |= {f"{prefix}.mlp.fc1": (mlp, width), f"{prefix}.mlp.fc2": (width, mlp)}
    modules |= {
        "multi_modal_projector.linear_1": (projector, width),
        "multi_modal_projector.linear_2": (hidden, projector),
        "patch_merge_mlp.linear_1": (projector, 4 * hidden),
        "patch_merge_mlp.linear_2": (hidden, projector),
    }
    shapes = {f"{tower}.embeddings.patch_embedding.weight": (width, 3, 2, patch, patch)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes
