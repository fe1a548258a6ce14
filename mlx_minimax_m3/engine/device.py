"""Settings of MLX's device and allocator for a model that fills the machine."""

import os

import mlx.core as mx

# MLX's defaults end a command buffer after about 50 launches or 50 MB of inputs, which one stack of experts passes.
# oMLX's authors measured 8% from these values on this model; the cap on inputs ends a buffer every few layers.
_COMMAND_BUFFER = {"MLX_MAX_OPS_PER_BUFFER": "4000", "MLX_MAX_MB_PER_BUFFER": "4000"}
# Freed buffers kept for reuse. Unbounded, prompts of growing length leave buffers that no later request fits.
_MAX_FREED = 2 << 30


def size_command_buffers() -> None:
    """Call before MLX first touches the GPU, which is when it reads these. The user's own values stand."""
    for name, value in _COMMAND_BUFFER.items():
        os.environ.setdefault(name, value)


def hold_memory(usable: int, spare: int) -> None:
    """Keep weights wired, since macOS otherwise pages them out between steps, and bound the freed buffers."""
    if mx.metal.is_available():
        mx.set_wired_limit(int(mx.device_info(mx.Device(mx.gpu))["max_recommended_working_set_size"]))
        # A command buffer holds its temporaries until it ends. Past this limit, MLX ends one early and waits.
        mx.set_memory_limit(usable)
    mx.set_cache_limit(min(spare, _MAX_FREED))
