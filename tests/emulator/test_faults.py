"""Each check catches a fault seeded into a kernel that is otherwise right."""

import mlx.core as mx
import pytest

from tests.emulator.errors import FaultError, RejectedError
from tests.emulator.kernel import Emulator
from tests.support.emulation import needs_emulator

pytestmark = needs_emulator

HEADER = "inline float twice(float x) { return 2.0 * x; }\n"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
# Reverses 64 values twice over, through threadgroup memory.
SOURCE = f"""
    threadgroup float staged[64];
    const uint i = thread_position_in_threadgroup.x;
    const device float* from = x + i;
    staged[i] = from[0];
    {BARRIER} // first
    float y = twice(staged[63 - i]);
    {BARRIER} // second
    staged[i] = y;
    {BARRIER}
    out[i] = bfloat(staged[63 - i] + shift[0]);
"""
MATRIX = "simdgroup_matrix<float, 8, 8> m = {}; if (i > 0) simdgroup_multiply_accumulate(m, m, m, m);"


def run(source=SOURCE, header=HEADER):
    kernel = Emulator().metal_kernel("seeded", ["x", "shift"], ["out"], source, header)
    return kernel(
        inputs=[mx.arange(64.0), mx.ones(1)],
        output_shapes=[(64,)],
        output_dtypes=[mx.bfloat16],
        grid=(64, 1, 1),
        threadgroup=(64, 1, 1),
    )[0]


def test_the_kernel_without_a_fault_is_right():
    assert run().tolist() == [2 * i + 1 for i in range(64)]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("from[0]", "from[1]", r"outside x: byte 256 of 256\n.*from\[1\]"),
        ("from[0]", "from[-1]", "outside x: byte -4"),
        ("from[0]", "(&staged[0])[i + 64]", "outside threadgroup memory"),
        ("from[0]", "(*(const device float4*)(x + 1)).x", "misaligned"),
        (f"{BARRIER} // first", "", "nothing wrote"),
        (f"{BARRIER} // first", BARRIER.replace("mem_threadgroup", "mem_none"), "no barrier since .* write"),
        (f"{BARRIER} // second", "", "no barrier since"),
        (f"{BARRIER} // second", "simdgroup_barrier(mem_flags::mem_threadgroup);", "no barrier since"),
        ("staged[i] = y;", f"y = staged[0]; {BARRIER} y = staged[0]; if (i == 63) staged[0] = y;", "'s read"),
        ("out[i] =", f"if (i < 32) {BARRIER} out[i] =", "not every thread"),
        ("out[i] =", "if (i > 0) out[i] =", "2 bytes of out were never written"),
        ("staged[i] = y;", MATRIX, "inactive lanes"),
        ("staged[i] = y;", "float own[4]; own[i] = y;", "index past an array"),
        ("staged[i] = y;", "staged[i] = int(i) * 100000000;", "signed overflow"),
    ],
)
def test_faults_at_run_time(right, wrong, message):
    with pytest.raises(FaultError, match=message):
        run(SOURCE.replace(right, wrong))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("= x + i", "= shift", "cannot initialize"),
        ("= x + i", "= (const device float*)shift", "one address space to another"),
        ("const device float* from", "const float* from", "needs an address space"),
        ("float y", "double y", "poisoned"),
        ("float y", "long long y", "no long long"),
        ("float y", "float kernel; float y", "keyword"),
        ("float y", "auto f = [&](int n) { return n; }; float y", "lambdas"),
        ("float y", "float own[i]; float y", "variable length"),
        ("// first", "// é", "ASCII"),
        ("from[0]", "max(i, 1)", "ambiguous"),
        ("from[0]", "expf(from[0])", "undeclared"),
        ("out[i] = bfloat(", "out[i] = (", "bfloat implicitly"),
        ("float y", "bfloat sum = bfloat(0.0f); sum += 1.0f; float y", "bfloat implicitly"),
        ("staged[64]", "staged[8193]", "32772 bytes of threadgroup memory"),
    ],
)
def test_sources_that_metal_refuses(right, wrong, message):
    with pytest.raises(RejectedError, match=message):
        run(SOURCE.replace(right, wrong))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("float two = 2;\nfloat twice(float x) { return two * x; }\n", "mutable global"),
        ("float twice(float x) {\n  threadgroup float own[1];\n  return own[0];\n}\n", "outside the kernel"),
        ("float twice(float x) { return x > 0 ? twice(x - 1) + 2 : 0; }\n", "recursive"),
    ],
)
def test_headers_that_metal_refuses(header, message):
    with pytest.raises(RejectedError, match=message):
        run(header=header)


def test_strides_and_partial_threadgroups_are_kept():
    source = "uint i = thread_position_in_grid.x; out[i] = x[i * x_strides[0]] + threads_per_threadgroup.x;"
    emulator = Emulator(count_distinct=True)
    kernel = emulator.metal_kernel("strided", ["x"], ["out"], source, ensure_row_contiguous=False)
    (out,) = kernel(
        inputs=[mx.arange(30)[::3]],
        output_shapes=[(10,)],
        output_dtypes=[mx.int32],
        grid=(10, 1, 1),
        threadgroup=(8, 1, 1),
    )
    assert out.tolist() == [3 * i + (8 if i < 8 else 2) for i in range(10)]
    assert emulator.dispatches[0].traffic["x"] == (40, 40)


@pytest.mark.parametrize(("step", "copied"), [(1, []), (2, ["x"])])
def test_an_input_that_mlx_would_copy_is_recorded(step, copied):
    emulator = Emulator()
    kernel = emulator.metal_kernel("second", ["x"], ["out"], "out[thread_position_in_grid.x] = x[1];")
    one = (1, 1, 1)
    (out,) = kernel(
        inputs=[mx.arange(30)[::step]],
        output_shapes=[(1,)],
        output_dtypes=[mx.int32],
        grid=one,
        threadgroup=one,
    )
    assert out.item() == step and emulator.dispatches[0].copied == copied
