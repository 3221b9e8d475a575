"""Uses of ONNX Runtime's rarer ops, and of those that ONNX has dropped: models and inputs."""

import numpy as np

from tests.formats.models import Fixed, floats, single
from tests.formats.whole_nodes import every

USES = []
"""Each is a model and its inputs, which `test_contrib` runs here and in ONNX Runtime."""
rng = np.random.default_rng(0)


def use(op, *operands, domain="com.microsoft", **attrs):
    USES.append(single(op, operands, domain=domain, **{"dynamic": [0]} | attrs))


def x(*shape):
    return floats(rng, *shape)


def w(*shape):
    return Fixed(x(*shape) / 3)


def steps(*shape, high=256):
    return rng.integers(0, high, shape, np.uint8)


def scales(*shape):
    return Fixed(rng.uniform(0.002, 0.01, shape), np.float32)


def zero(*shape):
    return Fixed(steps(*shape, high=128))


OLD = {"domain": "", "opset": 9}
for op in ("Affine", "ScaledTanh", "ParametricSoftplus"):
    use(op, x(2, 3), alpha=0.5, beta=-2.0, **OLD)
use("Scale", x(2, 3), scale=1.5, **OLD)
use("ImageScaler", x(2, 3, 2, 2), scale=0.5, bias=[1.0, -2.0, 3.0], **OLD)
use("Crop", x(1, 2, 6, 7), border=[1, 2, 0, 1], **OLD)
use("Crop", x(1, 2, 6, 7), border=[1, 2, 0, 0], scale=[2, 3], **OLD)
use("DynamicSlice", x(4, 5), np.int64([1, -3]), np.int64([9, -1]), **OLD)
use("DynamicSlice", x(4, 5), np.int32([1]), Fixed([3], np.int32), Fixed([1], np.int32), **OLD)
for attrs in every(across_channels=[None, 1], normalize_variance=[None, 0]):
    use("MeanVarianceNormalization", x(2, 3, 4, 5), domain="", opset=8, **attrs)
use("Trilu", x(2, 3, 4), np.array(1), upper=0)
use("Trilu", x(3, 4))
use("GatherND", x(3, 4, 2), np.int32([[0, 1], [2, -1]]))
use("Range", Fixed(2), np.array(7))
use("Range", Fixed(2, np.float32), Fixed(-1, np.float32), Fixed(-0.5, np.float32))
use("ExpandDims", x(2, 3), Fixed(-1, np.int32))
for mode in ("constant", "reflect", "edge"):
    use("Pad", x(3, 4), Fixed([1, 0, 2, 1]), Fixed([1.5], np.float32), mode=mode)
for attrs in every(mode=[None, "nearest", "bicubic"], padding_mode=[None, "reflection"]):
    use("GridSample", x(2, 2, 4, 5), x(2, 3, 3, 2), **attrs)
for attrs in every(metric=["euclidean", "sqeuclidean"]):
    use("CDist", x(4, 3), w(5, 3), **attrs)
use("QuantizeLinear", x(2, 3), scales(), Fixed(9, np.uint16))
use("DequantizeLinear", steps(2, 3), scales(3), zero(3), axis=1)
use("TransposeMatMul", x(2, 3), x(4, 3), transB=1, alpha=0.5)
use("MatMulIntegerToFloat", steps(2, 4), zero(4, 3), scales(), scales(3), zero(), zero(3), w(3))

MASK = np.int32([[1, 1, 1], [1, 1, 0]])
for columns, mask, past in [
    ((), MASK, None),
    ((24,), np.int32([3, 1]), None),
    ((), None, x(2, 2, 2, 4, 4)),
]:
    operands = [steps(2, 3, 8), zero(8, 24), w(24), scales(), scales(*columns), mask]
    attrs = {"unidirectional": 1, "outputs": 2} if mask is None else {"scale": 0.3}
    use("QAttention", *operands, zero(), zero(*columns), past, num_heads=2, **attrs)
for segments, mask in [(MASK, MASK), (None, None)]:
    tables = [zero(5, 8), zero(4, 8), None if segments is None else zero(2, 8), zero(8), zero(8)]
    grids = [table and make() for make in (scales, zero) for table in tables]
    use(
        "QEmbedLayerNormalization",
        MASK * 4,
        segments,
        *tables,
        mask,
        *grids,
        outputs=2,
        epsilon=1e-5,
    )
for last in (0, 1):
    operands = [
        steps(2, 4, 4, 4),
        scales(),
        zero(),
        zero(6, 2, 3, 3),
        scales(6),
        Fixed([3] * 6, np.uint8),
    ]
    operands += [Fixed(0.05, np.float32), zero(), Fixed(range(6), np.int32)]
    use("QLinearConv", *operands, channels_last=last, group=2, pads=[1, 0, 1, 1])
use("NhwcMaxPool", steps(2, 6, 5, 3), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)
for attrs in every(quant_type=[0, 1]):
    use("MatMulBnb4", x(3, 21), Fixed(steps(53)), w(7), K=21, N=5, block_size=16, **attrs)

for attrs in every(activation=[None, "silu"], dilation=[None, 2], channels_last=[None, 1]):
    kept, order = 2 * (attrs["dilation"] or 1), (0, 2, 1) if attrs["channels_last"] else (0, 1, 2)
    tokens, past = (x(2, 4, n).transpose(order).copy() for n in (3, kept))
    more = [w(4), past] if attrs["activation"] else []
    use("CausalConvWithState", tokens, w(4, 1, 3), *more, outputs=2, **attrs)
for rule, queries, keys, heads, decays, rates in [
    ("linear", 2, 2, 2, 0, 0),
    ("gated", 4, 2, 2, 8, 0),
    ("delta", 2, 2, 2, 0, 1),
    ("gated_delta", 2, 2, 4, 4, 4),
    ("gated_delta", 4, 1, 2, 2, 2),
]:
    operands = [x(2, 3, queries * 4), x(2, 3, keys * 4) / 2, x(2, 3, heads * 5)]
    operands += [x(2, heads, 4, 5) if decays else None, -abs(x(2, 3, decays)) if decays else None]
    attrs = {"q_num_heads": queries, "kv_num_heads": heads, "scale": 0.3 if rates else None}
    rate = abs(x(2, 3, rates)) / 2 if rates else None
    use("LinearAttention", *operands, rate, update_rule=rule, outputs=2, dynamic=[0, 1], **attrs)
use("LinearAttentionGate", x(2, 3, 4), w(4), w(4), x(2, 3, 4), outputs=2)
use("LinearAttentionGate", x(2, 3, 4), w(4), w(4))
for attrs in every(activation=[None, "sigmoid"]):
    use("GatedRMSNorm", x(2, 3, 8), w(4), x(2, 3, 8), epsilon=0.01, **attrs)
use("GatedAdd", x(2, 3, 4), x(2, 3, 4), x(2, 3, 1))
for attrs in every(mrope_layout=[0, 1], interleaved=[0, 1]):
    tokens = x(2, 3, 40) if attrs["interleaved"] else x(2, 2, 3, 20)
    attrs |= {"mrope_section": [4, 2, 2], "num_heads": 2, "rotary_embedding_dim": 16}
    use("MRotaryEmbedding", tokens, rng.integers(0, 9, (3, 2, 3)), w(9, 8), w(9, 8), **attrs)

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "dynamic": [0, 1]}
LIMITED = SWIGLU | {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.8}
for tokens in (1, 5):
    for attrs in every(normalize_routing_weights=[0, 1]):
        operands = [x(1, tokens, 32), x(tokens, 6), w(6, 64, 32), w(6, 64), w(6, 32, 32), w(6, 32)]
        use("MoE", *operands, **LIMITED, **attrs)
use("MoE", x(3, 8), x(3, 4), w(4, 12, 8), None, w(4, 8, 6), **SWIGLU, normalize_routing_weights=1)
for bits, block in [(2, None), (2, 16), (4, None), (4, 16), (8, None)]:
    attrs = {"expert_weight_bits": bits, "block_size": block, "normalize_routing_weights": 1}
    blocks = [4] * bool(block)
    layers = [[Fixed(steps(4, n, 8 * bits)), scales(4, n, *blocks), w(4, n)] for n in (128, 64)]
    zeros = [
        Fixed(steps(4, n, bits // 2) if blocks else steps(4, n * bits // 8)) for n in (128, 64)
    ]
    for more in ([], [None] * 3 + zeros):
        use("QMoE", x(1, 3, 64), x(3, 4), *layers[0], *layers[1], *more, **LIMITED, **attrs)


STAND_INS = []
"""For the ops that ONNX Runtime lacks on the CPU: a model, its inputs, and standard nodes."""


def stand_in(text, op, *operands, **attrs):
    model, feed = single(op, operands, domain="com.microsoft", **attrs)
    STAND_INS.append((model, feed, text))


for keep in (0, 1):
    text = f"""a = DequantizeLinear(x0, x1, x2)
        b = ReduceMean<axes = [0, -1], keepdims = {keep}>(a)  y0 = QuantizeLinear(b, x3, x4)"""
    grids = [scales(), zero(), scales(), zero()]
    stand_in(text, "QLinearReduceMean", steps(3, 4, 5), *grids, axes=[0, -1], keepdims=keep)
text = "a = MatMul(x0, x1)  b = Add(a, x2)  y0 = com.microsoft.FastGelu(b)"
stand_in(text, "GemmFastGelu", x(2, 3, 4), w(4, 5), w(5))
stand_in("y0 = Sum(x0, x1, x2)", "BiasAdd", x(2, 3, 4), w(4), x(2, 3, 4))
text = "a = Add(x0, x1)  b, c = Split<axis = 2>(a)  d = com.microsoft.Gelu(c)  y0 = Mul(b, d)"
stand_in(text, "BiasSplitGelu", x(2, 3, 8), w(8))
FIRST, LAST = "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>"
text = f"a = {FIRST}(x0)  b = {FIRST}(x1)  c = Conv<strides = [2, 1]>(a, b, x2)  y0 = {LAST}(c)"
stand_in(text, "NhwcConv", x(2, 5, 6, 3), w(4, 3, 2, 3), w(4), strides=[2, 1])
NORMED = f"""a = {FIRST}(y1)  rows = Constant<value_ints = [2, 2, -1]>()  b = Reshape(a, rows)
    ones = Constant<value_floats = [1.0, 1.0]>()  zeros = Sub(ones, ones)
    c = InstanceNormalization(b, ones, zeros)  shape = Shape(a)  d = Reshape(c, shape)
    e = {LAST}(d)  f = Mul(e, x1)  g = Add(f, x2)  h = Sigmoid(g)"""
IMAGE = [x(2, 3, 5, 6), w(6), w(6)]
stand_in(
    f"y1 = Identity(x0) {NORMED} y0 = Identity(g)", "GroupNorm", *IMAGE, groups=2, activation=0
)
for skip in (x(2, 3, 5, 6), x(2, 6)):
    sizes = [2, 3, 5, 6] if skip.ndim > 2 else [2, 1, 1, 6]
    text = f"""sizes = Constant<value_ints = {sizes}>()
        skip = Reshape(x3, sizes)  y1 = Sum(x0, skip, x4)  {NORMED}  y0 = Mul(g, h)"""
    stand_in(text, "SkipGroupNorm", *IMAGE, skip, w(6), groups=2, activation=1, outputs=2)
