"""The com.microsoft ops against ONNX Runtime, which defines them."""

import numpy as np
import pytest

import fusewright as fw
from tests.formats.models import Fixed, assert_same, check, floats, in_onnxruntime, single

rng = np.random.default_rng(0)


def x(*shape):
    return floats(rng, *shape)


def w(*shape):
    return Fixed(floats(rng, *shape) / 2)


def i32(data):
    return np.array(data, np.int32)


def packed(*shape):
    return Fixed(rng.integers(0, 256, shape), np.uint8)


TOKENS, MASK = x(2, 3, 16), i32([[1, 1, 1], [1, 1, 0]])
LINEAR, HEADS = [TOKENS, w(16, 48), w(48)], {"num_heads": 2}
GROUPED = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
PROMPT = [x(2, 3, 64), x(2, 3, 32), x(2, 3, 32), None, None, i32([2, 2]), i32(3)]
STEP = [x(2, 1, 64), x(2, 1, 32), x(2, 1, 32), x(2, 2, 4, 16), x(2, 2, 4, 16), i32([4, 2]), i32(5)]
TABLES = [w(8, 8), w(8, 8)]
CASES = [
    ("Gelu", [TOKENS], {}),
    ("BiasGelu", [TOKENS, w(16)], {}),
    ("FastGelu", [TOKENS, w(16)], {}),
    ("QuickGelu", [TOKENS], {"alpha": 1.5}),
    ("FusedMatMul", [TOKENS, x(2, 5, 16)], {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [TOKENS, x(3, 2, 5)], {"transA": 1, "transBatchA": 1}),
    ("FusedGemm", [x(3, 4), w(4, 5), w(5)], {"activation": "LeakyRelu", "activation_alpha": 0.2}),
    (
        "FusedConv",
        [x(1, 2, 5, 5), w(3, 2, 3, 3), w(3), x(1, 3, 3, 3)],
        {"activation": "Clip", "activation_params": [0.0, 1.0]},
    ),
    (
        "SkipLayerNormalization",
        [TOKENS, x(2, 3, 16), w(16), w(16), w(16)],
        {"outputs": ["y", "", "", "sum"]},
    ),
    ("SkipSimplifiedLayerNormalization", [TOKENS, x(2, 3, 16), w(16), w(16)], {"epsilon": 1e-5}),
    ("SimplifiedLayerNormalization", [TOKENS, w(16)], {"domain": ""}),
    (
        "EmbedLayerNormalization",
        [i32([[1, 4, 2], [0, 3, 3]]), MASK, w(5, 8), w(6, 8), w(2, 8), w(8), w(8), MASK],
        {"outputs": 3},
    ),
    ("Attention", [*LINEAR, MASK], HEADS),
    ("Attention", [*LINEAR, i32([3, 2])], HEADS | {"unidirectional": 1, "scale": 0.1}),
    ("Attention", [*LINEAR, None, None, x(1, 2, 3, 3)], HEADS | {"qkv_hidden_sizes": [8, 8, 32]}),
    ("Attention", [*LINEAR, None, x(2, 2, 2, 4, 8)], HEADS | {"outputs": 2, "unidirectional": 1}),
    ("MultiHeadAttention", [TOKENS, x(2, 3, 16), x(2, 3, 8), w(40), MASK], HEADS),
    ("MultiHeadAttention", [TOKENS, x(2, 2, 5, 8), x(2, 2, 5, 8)], HEADS),
    (
        "MultiHeadAttention",
        [TOKENS, x(2, 3, 16), x(2, 3, 16), None, None, None, x(2, 2, 4, 8), x(2, 2, 4, 8)],
        HEADS | {"outputs": 3, "unidirectional": 1},
    ),
    ("RotaryEmbedding", [x(2, 3, 32), np.array([2]), *TABLES], {}),
    ("RotaryEmbedding", [x(2, 2, 3, 16), MASK.astype(np.int64), *TABLES], {"interleaved": 1}),
    (
        "RotaryEmbedding",
        [x(2, 3, 64), np.array([0]), *TABLES],
        HEADS | {"rotary_embedding_dim": 16},
    ),
    ("GroupQueryAttention", PROMPT, GROUPED),
    ("GroupQueryAttention", PROMPT, GROUPED | {"local_window_size": 2, "softcap": 2.0}),
    ("GroupQueryAttention", [x(2, 3, 128), None, None, *PROMPT[3:]], GROUPED),
    ("GroupQueryAttention", [*STEP, *TABLES], GROUPED | {"do_rotary": 1}),
    *(
        ("GroupQueryAttention", [*operands, *TABLES, np.array(ids)], GROUPED | {"do_rotary": 1})
        for operands, ids in [
            (PROMPT, [[2, 0, 1], [5, 1, 4]]),
            (STEP, [[6], [1]]),
            (STEP, [[6, 3], [1, 0]]),
            ([*(v[:1] for v in PROMPT[:3] + STEP[3:5]), i32([6]), i32(7)], [[5, 0, 3]]),
        ]
    ),
    ("GroupQueryAttention", [*STEP, None, None, None, x(2, 1, 1, 5), w(4)], GROUPED),
    ("MatMulNBits", [x(2, 40), packed(5, 3, 8), w(15)], {"K": 40, "N": 5, "block_size": 16}),
    (
        "MatMulNBits",
        [x(2, 48), packed(5, 3, 8), w(5, 3), packed(5, 2), None, w(5)],
        {"K": 48, "N": 5, "block_size": 16},
    ),
    ("DynamicQuantizeMatMul", [TOKENS, packed(16, 4), Fixed(0.01, np.float32), packed()], {}),
]


def models():
    usual = {"domain": "com.microsoft", "dynamic": (0,)}
    return [single(op, operands, **usual | attrs) for op, operands, attrs in CASES]


@pytest.mark.parametrize(("model", "feed"), models(), ids=[case[0] for case in CASES])
def test_agrees_with_onnxruntime(model, feed):
    graph = check(model, feed, compiled=True)
    assert not {"onnx_reference", "onnx_deferred"} & set(graph.op_types())


def test_an_option_without_support_is_named():
    model, _ = single("Attention", LINEAR, domain="com.microsoft", do_rotary=1, **HEADS)
    with pytest.raises(fw.FusewrightError, match=r"Attention node .* no support for do_rotary"):
        fw.load(model)


@pytest.mark.parametrize("op", ["Skip", "SkipSimplified", "Embed"])
def test_a_float16_norm_adds_in_float32(op):
    large, ones = np.float16([[40000, -40000] * 4]), Fixed(np.ones(8), np.float16)
    operands = [large[None], large[None], ones]
    if op == "Embed":
        operands = [i32([[0]]), None, large, large, None, ones, Fixed(np.zeros(8), np.float16)]
    model, feed = single(f"{op}LayerNormalization", operands, domain="com.microsoft")
    got = fw.compile(model).run(feed)["y0"]
    np.testing.assert_array_equal(got, np.sign(large)[None], strict=True)


@pytest.mark.parametrize("rotary", [0, 1])
def test_grouped_attention_on_a_borrowed_cache(rotary):
    operands = [x(1, 1, 64), x(1, 0, 32), x(1, 0, 32), x(1, 2, 6, 16), x(1, 2, 6, 16), i32([5])]
    operands += [i32(6), *TABLES * rotary]
    attrs = GROUPED | {"do_rotary": rotary, "k_quant_type": "NONE", "v_quant_type": "NONE"}
    model, feed = single("GroupQueryAttention", operands, domain="com.microsoft", **attrs)
    assert_same(fw.compile(model).run(feed).values(), in_onnxruntime(model, feed))


@pytest.mark.parametrize("capacity", [0, 3, 5])
def test_a_sliding_cache_over_several_steps(capacity):
    """ONNX Runtime needs room for the window from the start. Rows out of use may differ."""
    attrs = GROUPED | {"local_window_size": 3, "sliding_window_cache": 1}
    ours, theirs = ([np.zeros((1, 2, n, 16), "f")] * 2 for n in (capacity, capacity or 3))
    total = 0
    for tokens in (2, 1, 1, 4, 1, 1):
        total += tokens
        new, lengths = [x(1, tokens, n) for n in (64, 32, 32)], [i32([total - 1]), i32(total)]
        mine, other = (
            single("GroupQueryAttention", new + cache + lengths, domain="com.microsoft", **attrs)
            for cache in (ours, theirs)
        )
        got, *ours = fw.compile(mine[0], backend="reference").run(mine[1]).values()
        expected, *theirs = in_onnxruntime(*other)
        used = min(total, 3)
        assert_same([got, ours[0][:, :, :used]], [expected, theirs[0][:, :, :used]])


def test_a_bound_cache_is_updated_in_place():
    from fusewright.compat import onnxruntime as ort

    caches = [x(1, 2, 9, 16), x(1, 2, 9, 16)]
    operands = [x(1, 1, 64), x(1, 1, 32), x(1, 1, 32), *caches, i32([5]), i32(6)]
    model, feed = single("GroupQueryAttention", operands, domain="com.microsoft", **GROUPED)
    expected, before = in_onnxruntime(model, feed), caches[0].copy()
    session = ort.InferenceSession(model.SerializeToString())
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
    binding.bind_output("y0")
    for name, cache in zip(("y1", "y2"), caches, strict=True):
        binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(cache))
    session.run_with_iobinding(binding)
    assert_same(
        [binding.get_outputs()[0].numpy(), caches[0][:, :, :6]],
        [expected[0], expected[1][:, :, :6]],
    )
    np.testing.assert_array_equal(caches[0][:, :, 6:], before[:, :, 6:])  # A copy has zeros there.
