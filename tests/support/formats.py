"""Tiny random checkpoints in each published format and layout, each with an FP32 twin of equal values."""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_minimax_m3.checkpoint import exl3
from tests.support.checkpoints import DEMO, PROCESSOR_FILES, random_weights, tiny_config

_TYPES = {"float32": "F32", "float16": "F16", "uint32": "U32", "int32": "I32", "int16": "I16", "uint8": "U8"}


class Typed(NamedTuple):
    """An array whose type in the file is one that NumPy lacks."""

    dtype: str
    array: np.ndarray


def save(path, tensors):
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        dtype, array = tensor if isinstance(tensor, Typed) else (_TYPES[tensor.dtype.name], tensor)
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_folder(folder, config, tensors, shards=3):
    """Shards are cut by count from the sorted names, so that one matrix's tensors can span two."""
    folder.mkdir(parents=True)
    names = sorted(tensors)
    files = {
        n: f"model-{i * shards // len(names) + 1:05}-of-{shards:05}.safetensors" for i, n in enumerate(names)
    }
    for file in set(files.values()):
        save(folder / file, {name: tensors[name] for name in names if files[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    for name in PROCESSOR_FILES:
        shutil.copyfile(DEMO / name, folder / name)
    return folder


# An encoder takes FP32 weights, and gives tensors by suffix and the values that they stand for.


def plain(w):
    return {"weight": w}, w


def _mlx(w, **how):
    parts = mx.quantize(mx.array(w), **how)
    return *map(np.array, parts), np.array(mx.dequantize(*parts, **how, dtype=mx.float32))


def affine(w, bits=4, group_size=64):
    *parts, values = _mlx(w, bits=bits, group_size=group_size)
    return dict(zip(("weight", "scales", "biases"), parts, strict=True)), values


def mxfp8(w):
    codes, scales, values = _mlx(w, mode="mxfp8")
    return {"weight": Typed("F8_E4M3", codes.view(np.uint8)), "weight_scale_inv": scales}, values


def mxfp4(w):
    codes, scales, values = _mlx(w, mode="mxfp4")
    return {"weight": codes.view(np.uint8), "weight_scale": scales}, values


def nvfp4(w, style="release"):
    divisor = np.array(2688 / np.abs(w).max(), np.float32)
    codes, scales, values = _mlx(w * divisor, mode="nvfp4")
    data, scale, one = (
        codes.view(np.uint8),
        {"weight_scale": Typed("F8_E4M3", scales)},
        np.ones((), np.float32),
    )
    tensors = {
        "release": scale | {"weight_packed": data, "weight_global_scale": divisor, "input_global_scale": one},
        "modelopt": scale | {"weight": data, "weight_scale_2": np.array(1 / divisor), "input_scale": one},
        "mlx-vlm": {"weight": codes, "scales": scales, "weight_global_scale": divisor},
        "omlx": {"weight": codes, "scales": scales, "multiplier": np.array(1 / divisor)},
    }
    return tensors[style], values / divisor


def fp8(w):
    scales = np.abs(w).max(axis=1) / 448
    codes = mx.to_fp8(mx.array(w / scales[:, None]))
    values = np.array(mx.from_fp8(codes, mx.float32)) * scales[:, None]
    return {"weight": Typed("F8_E4M3", np.array(codes)), "weight_scale": scales}, values


def int4(w, symmetric=False):
    def pack(nibbles):
        return np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)

    groups = w.reshape(len(w), -1, 32)
    steps = np.ptp(groups, axis=-1) / 15
    zeros = np.full_like(steps, 8) if symmetric else np.clip(np.round(-groups.min(-1) / steps), 0, 15)
    codes = np.clip(np.round(groups / steps[..., None]) + zeros[..., None], 0, 15)
    tensors = {"weight_packed": pack(codes.reshape(w.shape).astype(np.uint8)), "weight_scale": steps}
    tensors["weight_shape"] = Typed("I64", np.array(w.shape))
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T.astype(np.uint8)).T
    return tensors, ((codes - zeros[..., None]) * steps[..., None]).reshape(w.shape)


def trellis(w):
    """Random codes of a random width, at the weights' scale. Matrices too small for EXL3 are FP16."""
    rows, columns = w.shape
    if rows % 128 or columns % 128:
        return {"weight": w.astype(np.float16)}, w.astype(np.float16).astype(np.float32)
    random = np.random.default_rng(w[0, :4].view(np.uint32))
    codes = random.integers(
        -(2**15), 2**15, (columns // 16, rows // 16, 16 * random.integers(2, 7)), np.int16
    )
    suh, svh = (
        random.choice([-1, 1], n).astype(np.float16) * np.float16(w.std() ** 0.5) for n in (columns, rows)
    )
    values = np.array(exl3.decode(mx.array(codes), mx.array(suh), mx.array(svh), "mul1"))
    return {"trellis": codes, "suh": suh, "svh": svh, "mul1": np.zeros((), np.int32)}, values


# A layout rearranges a config and its tensors in place.


def _join(tensors, pattern, name, combine):
    """Replace each family of tensors that `pattern` matches by one."""
    families = {}
    for old in [old for old in tensors if re.fullmatch(pattern, old)]:
        families.setdefault(re.sub(pattern, name, old), []).append(tensors.pop(old))
    tensors.update({new: combine(members) for new, members in families.items()})


def _rename(tensors, *rules):
    for pattern, replacement in rules:
        tensors.update({re.sub(pattern, replacement, name): tensors.pop(name) for name in list(tensors)})


def stacked(config, tensors):
    for source, target in (("w1", "gate"), ("w3", "up"), ("w2", "down")):
        _join(tensors, rf"(.*)\.experts\.\d+\.{source}\.(\w+)", rf"\1.switch_mlp.{target}_proj.\2", np.stack)
    _rename(tensors, (r"_proj\.multiplier", "_scale"))


def _fuse_gate_up(tensors):
    _join(tensors, r"(.*)\.(gate|up)_proj\.(\w+)", r"\1.gate_up_proj.\3", partial(np.concatenate, axis=-2))


def shared_packed_in(config, tensors):
    stacked(config, tensors)
    for name in [name for name in tensors if ".shared_experts." in name]:
        stack = name.replace("shared_experts", "switch_mlp")
        tensors[stack] = np.concatenate([tensors[stack], tensors.pop(name)[None]])
    routed = {name: tensors.pop(name) for name in list(tensors) if "switch_mlp" in name}
    _fuse_gate_up(routed)
    tensors.update(routed)


def flat_and_fused(config, tensors):
    stacked(config, tensors)
    _fuse_gate_up(tensors)
    _join(tensors, r"(language.*)\.(index_)?[qkv]_proj\.(\w+)", r"\1.qkv_proj.\3", np.concatenate)
    _rename(tensors, (r"^language_model\.", ""), ("block_sparse_moe", "mlp"))
    tensors["dspark.norm.weight"] = np.zeros(4, np.float32)
    config.update(config.pop("text_config"), model_type="minimax_m3")


def text_only(config, tensors):
    stacked(config, tensors)
    for name in [name for name in tensors if not name.startswith("language_model.")]:
        del tensors[name]


def transformers_names(config, tensors):
    stacked(config, tensors)
    _fuse_gate_up(tensors)
    _rename(
        tensors,
        (r"switch_mlp\.(\w+)\.weight", r"experts.\1"),
        ("e_score", "gate.e_score"),
        ("block_sparse_moe", "mlp"),
        (r"\.index_", ".indexer."),
        (r"^language_model\.lm_head", "lm_head"),
        (r"^language_model\.model", "model.language_model"),
        ("embeddings.patch_embedding", "embeddings.proj"),
        (r"^vision_tower\.vision_model\.(encoder\.)?", "model.vision_tower."),
        ("^multi_modal", "model.multi_modal"),
        (r"^patch_merge_mlp\.", "model.multi_modal_projector.merge_"),
    )


class Pack(NamedTuple):
    experts: object = plain
    linears: object = plain
    """The decoder layers' other matrices."""
    ends: object = plain
    """The embedding and the head."""
    router: object = plain
    layout: object = None


_BITS8 = partial(affine, bits=8)
PACKS = {
    "plain": Pack(),
    "mxfp8": Pack(mxfp8, mxfp8),
    "nvfp4": Pack(nvfp4, mxfp8),
    "nvfp4-modelopt": Pack(partial(nvfp4, style="modelopt"), partial(nvfp4, style="modelopt")),
    "mxfp4": Pack(mxfp4),
    "mxfp4-attn-fp8": Pack(mxfp4, fp8),
    "int4": Pack(int4, partial(int4, symmetric=True)),
    "exl3": Pack(trellis, trellis),
    "mlx-4bit": Pack(affine, affine, affine, _BITS8, stacked),
    "mlx-packed-shared": Pack(affine, affine, affine, _BITS8, shared_packed_in),
    "mlx-nvfp4": Pack(partial(nvfp4, style="mlx-vlm"), _BITS8, layout=stacked),
    "mlx-text-3bit": Pack(partial(affine, bits=3), partial(affine, bits=6, group_size=32), layout=text_only),
    "omlx": Pack(partial(nvfp4, style="omlx"), partial(affine, bits=5), layout=stacked),
    "flat-fused": Pack(partial(affine, bits=2), _BITS8, _BITS8, layout=flat_and_fused),
    "transformers-names": Pack(layout=transformers_names),
}
"""All but "exl3" load as they are."""


def write_pack(folder, name, *, seed=0, shards=3, **overrides):
    """Write and return `folder/packed`, as `PACKS[name]` says, and `folder/twin`."""
    pack, folder = PACKS[name], Path(folder)
    if name == "exl3":
        overrides = {"hidden_size": 128, "intermediate_size": 128, "num_local_experts": 4} | overrides
    config, packed, twin = tiny_config(**overrides), {}, {}
    for path, value in random_weights(config, seed).items():
        if value.ndim != 2 or not path.startswith("language_model."):
            packed[path] = twin[path] = value
            continue
        kinds = {".experts.": pack.experts, ".gate.": pack.router, ".layers.": pack.linears, "": pack.ends}
        tensors, twin[path] = next(encode for mark, encode in kinds.items() if mark in path)(value)
        packed |= {path.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}
    twin_folder = write_folder(folder / "twin", config, twin)
    if pack.layout:
        pack.layout(config, packed)
    return write_folder(folder / "packed", config, packed, shards), twin_folder
