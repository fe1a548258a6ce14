import io

import mlx.core as mx
import numpy as np
import pytest

from mlx_minimax_m3.model.cache import LayerCache

TOKENS = np.random.default_rng(3).integers(0, 480, 120).tolist()


def feed(model, tokens, cache=None):
    return np.array(model(mx.array([tokens]), cache=cache)[0])


def test_growth_keeps_every_row_in_whole_blocks_and_is_rare():
    rows = np.random.default_rng(0).standard_normal((2, 20_000, 4), dtype=np.float32)
    cache, capacities = LayerCache(block_size=24), set()
    for chunk in np.split(rows, 400, axis=1):
        cache.append(mx.array(chunk), mx.array(chunk[:1]))
        mx.eval(cache.state)
        capacities.add(cache.capacity)
        assert cache.capacity % 24 == 0
        assert cache.offset <= cache.capacity <= 1.125 * cache.offset + 256 + 24
    assert len(capacities) < 30
    np.testing.assert_array_equal(np.array(cache.state[0])[:, :20_000], rows)
    np.testing.assert_array_equal(np.array(cache.state[1])[:, :20_000], rows[:1])


@pytest.mark.parametrize("kv_bits", [None, 4])
@pytest.mark.parametrize("keep", [0, 5, 32, 43, 48])
def test_trimmed_tokens_leave_no_trace(tiny_model, keep, kv_bits):
    model = tiny_model()
    cache = model.make_cache(kv_bits)
    feed(model, TOKENS[:keep] + [7] * 30, cache)
    for layer in cache:
        layer.offset -= 30
    logits = np.concatenate([feed(model, part, cache) for part in ([TOKENS[keep]], TOKENS[keep + 1 : 70])])
    np.testing.assert_allclose(logits, feed(model, TOKENS[:70], model.make_cache(kv_bits))[keep:], atol=1e-3)


@pytest.mark.parametrize("length", [0, 13, 48, 60])
def test_a_fork_and_its_source_go_their_own_ways(tiny_model, length):
    model = tiny_model()
    source = model.make_cache()
    feed(model, TOKENS[:60], source)
    fork, other = [layer.fork(length) for layer in source], TOKENS[::-1][:20]
    # The source writes first, over rows that the fork has not yet copied.
    for layer in source:
        layer.offset -= 20
    changed = feed(model, other, source)
    forked = feed(model, TOKENS[length:90], fork)
    later = feed(model, [9], source)
    np.testing.assert_allclose(forked, feed(model, TOKENS[:90])[length:], atol=1e-3)
    np.testing.assert_allclose(
        np.vstack([changed, later]), feed(model, [*TOKENS[:40], *other, 9])[40:], atol=1e-3
    )


@pytest.mark.parametrize(("kv_bits", "row_bytes"), [(None, 128), (8, 36), (4, 18)])
def test_only_sparse_layers_are_packed(tiny_model, kv_bits, row_bytes):
    cache = tiny_model().make_cache(kv_bits)
    feed(tiny_model(), TOKENS[:3], cache)
    assert [layer.nbytes // layer.capacity for layer in cache] == [4 * 128, 5 * row_bytes, 5 * row_bytes]


def pending_operations(arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return graph.getvalue().count("shape=rectangle")


@pytest.mark.parametrize(
    ("overrides", "kv_bits"),
    [
        ({}, None),
        ({"style": "M3.1"}, 4),
        ({"sparse_topk_blocks": 64}, None),
        ({"sparse_topk_blocks": 1}, None),
    ],
    ids=str,
)
def test_decoding_leaves_no_lazy_graph_on_the_cache(tiny_model, overrides, kv_bits):
    """Unevaluated appends each hold a buffer, and Metal stops at 499,000 of them."""
    assert pending_operations([mx.zeros(2) + 1]) > 0
    model = tiny_model(**overrides)
    cache = model.make_cache(kv_bits)
    # Single tokens cross the block budget, and later the end of the first buffers.
    for step, count in enumerate([1] * 45 + [210] + [1] * 15):
        mx.eval(model(mx.full((1, count), step), cache=cache))
        assert pending_operations([buffer for layer in cache for buffer in layer.state]) == 0
