"""Other projects' kernels, which are known to work on Macs, give right answers and raise no alarm.

Their sources are read from the installed packages, without importing them.
"""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from tests.emulator.kernel import Emulator
from tests.support.emulation import needs_emulator

pytestmark = needs_emulator


def installed(package, path):
    return (Path(next(iter(find_spec(package).submodule_search_locations))) / path).read_text()


def assigned(module, name):
    nodes = (node for node in ast.parse(module).body if isinstance(node, ast.Assign))
    return next(ast.literal_eval(node.value) for node in nodes if ast.unparse(node.targets[0]) == name)


def error(got, want):
    return (mx.abs(got - want).max() / mx.abs(want).max()).item()


@pytest.fixture(autouse=True)
def _seed():
    mx.random.seed(0)


def test_mlx_matrix_vector_product():
    text = installed("mlx", "include/mlx/backend/metal/kernels/quantized.h")
    names = ["get_pack_factor", "get_bytes_per_pack", "load_vector", "qdot", "qmv_fast_impl"]
    functions = (re.search(rf"^template <[^>]*>\n[\w ]+ {n}\(.*?^}}\n", text, re.M | re.S)[0] for n in names)
    header = "constant constexpr int SIMD_SIZE = 32;\n" + "".join(functions)
    source = """qmv_fast_impl<float, 64, 4>(w, scales, biases, x, y, columns, rows,
        threadgroup_position_in_grid, simdgroup_index_in_threadgroup, thread_index_in_simdgroup);"""
    x, parts = mx.random.normal((1, 1024)), mx.quantize(mx.random.normal((64, 1024)))
    emulator = Emulator(count_distinct=True)
    kernel = emulator.metal_kernel(
        "qmv", ["w", "scales", "biases", "x", "columns", "rows"], ["y"], source, header
    )
    (y,) = kernel(
        inputs=[*parts, x, 1024, 64],
        output_shapes=[(1, 64)],
        output_dtypes=[mx.float32],
        grid=(64, 8, 1),
        threadgroup=(64, 1, 1),
    )
    assert error(y, x @ mx.dequantize(*parts).T) < 1e-5
    assert emulator.dispatches[0].traffic["w"].distinct == parts[0].nbytes


def test_mlx_vlm_matrix_product_on_simdgroup_matrices():
    module = installed("mlx_vlm", "quantization/one_bit.py")
    source = assigned(module, "_ONE_BIT_QMM_SOURCE").replace("GROUP_SIZE", "64")
    names = ["x", "weight", "scales", "biases"]
    kernel = Emulator().metal_kernel("qmm", names, ["out"], source, assigned(module, "_ONE_BIT_QMM_HEADER"))
    bits = np.random.default_rng(0).integers(0, 2, (70, 128), dtype=np.uint8)
    x, scales, biases = mx.random.normal((37, 128)), mx.random.normal((70, 2)), mx.random.normal((70, 2))
    (out,) = kernel(
        inputs=[x, mx.array(np.packbits(bits, axis=1, bitorder="little").view(np.uint32)), scales, biases],
        template=[("T", mx.float32)],
        output_shapes=[(37, 70)],
        output_dtypes=[mx.float32],
        grid=(3 * 128, 2, 1),
        threadgroup=(128, 1, 1),
    )
    weights = mx.array(bits) * mx.repeat(scales, 64, axis=1) + mx.repeat(biases, 64, axis=1)
    assert error(out, x @ weights.T) < 1e-5


def test_mlx_vlm_sparse_attention_reads_each_key_once_per_query_head():
    module = installed("mlx_vlm", "models/minimax_m3_vl/language.py")
    source = assigned(module, "_MINIMAX_M3_SPARSE_PREFILL_ONE_PASS_SOURCE")
    names = ["queries", "keys", "values", "block_indices", "q_positions", "scale", "k_size"]
    emulator = Emulator(count_distinct=True)
    q, k, v = (mx.random.normal((rows, 128)).astype(mx.bfloat16) for rows in (16, 512, 512))
    sizes = {"D_SIZE": 128, "Q_LEN": 1, "NUM_Q_HEADS": 16, "NUM_KV_HEADS": 1, "GQA_FACTOR": 16}
    sizes |= {"NUM_INDEX_HEADS": 1, "INDEX_GROUP_SIZE": 16, "BLOCK_SIZE": 128, "TOPK_BLOCKS": 2}
    (out,) = emulator.metal_kernel("attention", names, ["out"], source)(
        inputs=[q, k, v, mx.array([2, 3]), mx.array([511]), mx.array([0.1]), mx.array([512])],
        template=[("T", mx.bfloat16), *sizes.items(), ("SELECTED_LENGTH", 256)],
        output_shapes=[q.shape],
        output_dtypes=[q.dtype],
        grid=(1024, 16, 1),
        threadgroup=(1024, 1, 1),
    )
    assert error(out, mx.softmax(0.1 * q.astype(mx.float32) @ k[256:].T, axis=-1) @ v[256:]) < 5e-3
    assert emulator.dispatches[0].traffic["keys"] == (16 * k[256:].nbytes, k[256:].nbytes)


def test_mlx_lm_expert_routing():
    source = assigned(installed("mlx_lm", "kernels/expert_routing.py"), "_ROUTING_SOURCE")
    names = ["logits", "bias", "multiplier", "eps", "scale"]
    logits, bias = mx.random.normal((9, 128)), mx.random.normal((128,)) / 10
    experts, weights = Emulator().metal_kernel("routing", names, ["inds", "weights"], source)(
        inputs=[logits, bias, 1.0, 0.0, 2.0],
        template=[("E", 128), ("K", 4)],
        output_shapes=[(9, 4)] * 2,
        output_dtypes=[mx.uint32, mx.float32],
        grid=(9 * 32, 1, 1),
        threadgroup=(256, 1, 1),
    )
    assert experts.tolist() == mx.argsort(-(mx.sigmoid(logits) + bias), axis=1)[:, :4].tolist()
    scores = mx.take_along_axis(mx.sigmoid(logits), experts, axis=1)
    assert error(weights, 2 * scores / scores.sum(axis=1, keepdims=True)) < 1e-5
