"""Make tests/checkpoint/format_goldens.safetensors: one matrix in each format, and what the format's own code
decodes it to.

    python scripts/make_format_goldens.py PATH/TO/exllamav3

It needs torch, compressed-tensors, nvidia-modelopt, amd-quark, ziglang and a checkout of
turboderp-org/exllamav3, whose CUDA decoder it compiles for the host.
"""

import ast
import ctypes
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

OUTPUT = Path(__file__).parents[1] / "tests" / "checkpoint" / "format_goldens.safetensors"
ROWS, COLUMNS = 16, 128
# An EXL3 matrix is at least 128 x 128. Its product with a few fixed rows stands in for it.
EXL3_SHAPE, EXL3_PROBES = (256, 128), 4
EXL3_CASES = [("mul1", bits) for bits in (2, 3, 4, 5, 6, 8)] + [("mcg", 3), ("", 1), ("", 7)]

# What the decoder needs of CUDA. The threads run in turn, and twice over, which stands in for the barrier.
HOST_CUDA = """
#include <stdint.h>
#define __device__
#define __global__
#define __launch_bounds__(n)
#define __shared__ static
#define __syncthreads()
typedef _Float16 half;
typedef half __half;
struct half2 { half x, y; };
union half2_uint32 { uint32_t bits; half2 as_half2; half2_uint32(uint32_t v) : bits(v) {} };
union half_uint16 { uint16_t bits; half as_half; half_uint16(uint16_t v) : bits(v) {} };
struct { int x, y; } threadIdx, blockIdx, gridDim;
half __low2half(half2 v) { return v.x; }
half __high2half(half2 v) { return v.y; }
half __ushort_as_half(uint16_t v) { return half_uint16(v).as_half; }
half __hadd(half a, half b) { return half(double(a) + double(b)); }
half __hfma(half a, half b, half c) { return half(double(a) * double(b) + double(c)); }
uint32_t __funnelshift_r(uint32_t lo, uint32_t hi, int n) { return (uint64_t(hi) << 32 | lo) >> (n & 31); }
uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
    for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
    return sum;
}
uint32_t lop3(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
    uint32_t out = 0;
    for (int i = 0; i < 32; i++)
        out |= (table >> ((a >> i & 1) << 2 | (b >> i & 1) << 1 | (c >> i & 1)) & 1) << i;
    return out;
}
"""
HOST_ENTRY = """
extern "C" void decode_tile(const uint16_t* packed, float* out) {
    uint16_t states[256];
    for (int t = 0; t < 256; t++) threadIdx.x = t % 128, unpack_trellis_kernel<BITS>(states, packed);
    for (int t = 0; t < 256; t++) out[t] = decode_3inst<CODEBOOK>(states[t]);
}
"""


def weight():
    """Rows of very different sizes, so that scales matter."""
    return torch.randn(ROWS, COLUMNS) * torch.logspace(-2.5, -0.5, ROWS)[:, None]


def compressed_tensors_cases():
    from compressed_tensors.compressors import NVFP4PackedCompressor, PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def case(compressor, scheme, w, **extra):
        groups = w.reshape(ROWS, -1, scheme.weights.group_size)
        scale, zero = calculate_qparams(
            groups.amin(-1), groups.amax(-1), scheme.weights, extra.get("weight_global_scale")
        )
        state = {"weight": w, "weight_scale": scale, "weight_zero_point": zero} | extra
        stored = compressor.compress(state, scheme)
        wide = stored["weight_scale"].float() if scheme.weights.type == "int" else stored["weight_scale"]
        return stored, compressor.decompress(stored | {"weight_scale": wide}, scheme)["weight"]

    for name, symmetric, group in (("int4-symmetric", True, 128), ("int4-asymmetric", False, 32)):
        weights = QuantizationArgs(num_bits=4, symmetric=symmetric, strategy="group", group_size=group)
        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        yield name, *case(PackedQuantizationCompressor, scheme, weight().bfloat16())
    w, scheme = weight(), preset_name_to_scheme("NVFP4A16", ["Linear"])
    yield (
        "nvfp4",
        *case(NVFP4PackedCompressor, scheme, w, weight_global_scale=generate_gparam(w.min(), w.max())),
    )


def modelopt_cases():
    torch.jit.script = lambda function: function  # ModelOpt 0.49 decorates with it, and torch 2.16 dropped it
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    codes, scale, second = NVFP4QTensor.quantize(weight(), 16)
    stored = {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    yield "nvfp4-modelopt", stored, codes.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    codes, scale = MXFP8QTensor.quantize(weight())
    yield "mxfp8", {"weight": codes._quantized_data, "weight_scale_inv": scale}, codes.dequantize(scale=scale)


def quark_cases():
    from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
    from quark.torch.export.utils import _fix_state_dict_key_on_save
    from quark.torch.quantization.config import config
    from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear

    specs = {
        "mxfp4-quark": config.OCP_MXFP4Spec(ch_axis=-1, is_dynamic=False),
        "fp8-channel": config.FP8E4M3PerChannelSpec(ch_axis=0, is_dynamic=False),
        "fp8-tensor": config.FP8E4M3PerTensorSpec(is_dynamic=False),
    }
    for name, spec in specs.items():
        linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
        linear.weight.data = weight()
        quantised = QuantLinear.from_float(linear, config.QLayerConfig(weight=spec.to_quantization_spec()))
        quantised(torch.eye(COLUMNS))
        exported = QParamsLinear(quantised, "quark", "reorder")
        stored = {_fix_state_dict_key_on_save(key)[0]: value for key, value in exported.state_dict().items()}
        yield name, stored, exported(torch.eye(COLUMNS)).T


def exl3_cases(checkout):
    package = checkout / "exllamav3"
    makers = {"torch": torch, "math": math, "had_k": 128, "had_n": 128}
    for file, names in {
        "modules/quant/exl3_lib/quantize.py": ("tensor_core_perm", "preapply_had_l", "preapply_had_r"),
        "modules/quant/exl3.py": ("get_weight_tensor",),
        "util/hadamard.py": ("sylvester",),
    }.items():
        for node in ast.walk(ast.parse((package / file).read_text())):
            if isinstance(node, ast.FunctionDef) and node.name in names:
                node.decorator_list = []
                exec(ast.unparse(node), makers)
    hadamard = torch.ones(1, 1)
    while len(hadamard) < 128:
        hadamard = makers["sylvester"](hadamard)
    makers["get_hadamard_dt"] = lambda size, device, dtype, scale: hadamard.to(dtype) * scale

    rows, columns = EXL3_SHAPE
    for codebook, bits in EXL3_CASES:
        trellis = torch.randint(-(2**15), 2**15, (columns // 16, rows // 16, 16 * bits), dtype=torch.int16)
        tiles = torch.empty(columns // 16, rows // 16, 256)
        decode = host_decoder(package / "exllamav3_ext" / "quant", bits, ("", "mcg", "mul1").index(codebook))
        for packed, out in zip(trellis.flatten(0, 1), tiles.flatten(0, 1), strict=True):
            decode(ctypes.c_void_p(packed.data_ptr()), ctypes.c_void_p(out.data_ptr()))
        tiles = tiles[..., makers["tensor_core_perm"]("cpu").argsort()]
        inner = tiles.reshape(columns // 16, rows // 16, 16, 16).transpose(1, 2).reshape(columns, rows)
        stored = {"trellis": trellis, "suh": torch.randn(columns).half(), "svh": torch.randn(rows).half()}
        layer = SimpleNamespace(su=None, sv=None, get_inner_weight_tensor=inner.clone, **stored)
        probes = torch.arange(EXL3_PROBES * columns).reshape(-1, columns).double().square().sin().float()
        marker = {codebook: torch.tensor(0, dtype=torch.int32)} if codebook else {}
        yield (
            f"exl3-{codebook or 'plain'}-{bits}",
            stored | marker,
            probes @ makers["get_weight_tensor"](layer),
        )


def host_decoder(sources, bits, codebook):
    def function(file, name):
        pattern = rf"^template <[^\n]*>\n(?:__global__[^\n]*\n)?[^\n]* {name}\b.*?^}}"
        return re.search(pattern, (sources / file).read_text(), re.MULTILINE | re.DOTALL)[0]

    text = function("codebook.cuh", "decode_3inst") + function("pack.cu", "unpack_trellis_kernel")
    text = re.sub(r'asm \("lop3.b32 %0, %0, (.*?);" : "\+r"\((\w+)\)\)', r"\2 = lop3(\2, \1)", text)
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "decoder.cpp"), Path(folder, f"decoder{bits}{codebook}.so")
        source.write_text(HOST_CUDA + text + HOST_ENTRY)
        options = [
            "-std=c++17",
            "-O1",
            "-fno-strict-aliasing",
            "-fno-exceptions",
            "-shared",
            f"-DBITS={bits}",
            f"-DCODEBOOK={codebook}",
        ]
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *options, source, "-o", library], check=True)
        return ctypes.CDLL(library).decode_tile


def main():
    torch.manual_seed(0)
    tensors = {}
    for cases in (compressed_tensors_cases(), modelopt_cases(), quark_cases(), exl3_cases(Path(sys.argv[1]))):
        for name, stored, decoded in cases:
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}
            tensors[f"{name}.decoded"] = decoded.float()
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, OUTPUT)


if __name__ == "__main__":
    main()
