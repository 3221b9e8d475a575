"""Paddle 3.3 runs these ops from a `.pdmodel`, but its functions for them only build PIR.

`install` puts in functions that add the legacy ops, so that any network can be written that way.
"""

import functools
import sys

import paddle
from paddle.base.framework import Variable, convert_np_dtype_to_dtype_
from paddle.base.layer_helper import LayerHelper

UNARY = """
    abs acos acosh asin atanh ceil cos cosh exp expm1 floor log log10 log1p log2 round rsqrt
    sigmoid sign sin sinh sqrt tanh
"""


def raw(kind, inputs, outputs, **attrs):
    """Add a legacy op. `outputs` maps its slots to their dtypes."""
    helper = LayerHelper(kind)
    results = {slot: helper.create_variable_for_type_inference(t) for slot, t in outputs.items()}
    helper.append_op(type=kind, inputs=inputs, outputs=results, attrs=attrs)
    return list(results.values())


def simple(kind, x, y=None, *, result=None, name=None, **attrs):
    inputs = {"X": x} if y is None else {"X": x, "Y": y}
    return raw(kind, inputs, {"Out": result or x.dtype}, **attrs)[0]


def listed(axis):
    return [] if axis is None else [axis] if isinstance(axis, int) else list(axis)


def reduction(kind, x, axis=None, keepdim=False, name=None, dtype=None):
    attrs = {"dim": listed(axis), "keep_dim": keepdim, "reduce_all": axis is None}
    if kind == "reduce_sum" and x.dtype in (paddle.bool, paddle.int32):
        attrs |= {"result": paddle.int64, "in_dtype": x.dtype, "out_dtype": paddle.int64}
    return simple(kind, x, **attrs)


def extreme(kind, x, axis=None, keepdim=False, dtype="int64"):
    attrs = {"axis": axis or 0, "keepdims": keepdim, "flatten": axis is None}
    return simple(kind, x, result=dtype, dtype=convert_np_dtype_to_dtype_(dtype), **attrs)


def matmul(x, y, transpose_x=False, transpose_y=False, name=None):
    return simple("matmul_v2", x, y, trans_x=transpose_x, trans_y=transpose_y)


def roll(x, shifts, axis=None):
    if isinstance(shifts, Variable):
        return raw("roll", {"X": x, "ShiftsTensor": shifts}, {"Out": x.dtype}, axis=listed(axis))[0]
    return simple("roll", x, shifts=listed(shifts), axis=listed(axis))


def index_put(x, indices, value, accumulate=False):
    inputs = {"x": x, "indices": list(indices), "value": value}
    return raw("index_put", inputs, {"out": x.dtype}, accumulate=accumulate)[0]


def grid_sample(x, grid, mode, padding_mode, align_corners):
    attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    return raw("grid_sampler", {"X": x, "Grid": grid}, {"Output": x.dtype}, **attrs)[0]


def bound(function, kinds, **attrs):
    return {name: functools.partial(function, kind, **attrs) for name, kind in kinds.items()}


FUNCTIONS = {
    **bound(simple, {name: name for name in [*UNARY.split(), "bmm", "dot"]}),
    **bound(simple, {n: f"elementwise_{n[:3]}" for n in ("multiply", "maximum", "minimum")}),
    **bound(simple, {n: f"{n}_v2" for n in ("isnan", "isinf", "isfinite")}, result="bool"),
    **bound(
        simple, {f"logical_{n}": f"logical_{n}" for n in ("and", "or", "xor", "not")}, result="bool"
    ),
    **bound(simple, {"greater_than": "greater_than"}, result="bool"),
    **bound(reduction, {n: f"reduce_{n}" for n in ("sum", "amax", "amin", "all", "any")}),
    **bound(extreme, {"argmax": "arg_max", "argmin": "arg_min"}),
    **{f.__name__: f for f in (matmul, roll, index_put, grid_sample)},
    "expand_as": lambda x, y: simple("expand_as_v2", x, y, target_shape=y.shape),
    "gelu": lambda x, approximate=False, name=None: simple("gelu", x, approximate=approximate),
    "logsumexp": lambda x, axis: simple("logsumexp", x, axis=listed(axis)),
    "softplus": lambda x, beta, limit: simple("softplus", x, beta=beta, threshold=limit),
    "tril": lambda x, diagonal=0: simple("tril_triu", x, diagonal=diagonal, lower=True),
    "triu": lambda x, diagonal=0: simple("tril_triu", x, diagonal=diagonal, lower=False),
}


def install():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "paddle"]
    for name, function in FUNCTIONS.items():
        native = getattr(paddle._C_ops, name)

        @paddle.jit.not_to_static
        def either(*arguments, function=function, native=native, **options):
            return (native if paddle.in_dynamic_mode() else function)(*arguments, **options)

        setattr(Variable, name, either)
        for module in modules:
            if vars(module).get(name) is native:
                setattr(module, name, either)
