"""Faults of the kinds that compilers really have, to be planted in our passes and kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fusewright.backends.cpu import block
from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.kernels import reduction, rows, window
from fusewright.backends.cpu.kernels.record import KERNELS
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.engine.options import built_in_passes
from fusewright.ir.builder import Builder
from fusewright.passes import activations, folding, layer_norm, simplify


@dataclass(frozen=True)
class Fault:
    """`scan` is a test in tests/passes as "file.function", or a pattern of the generated graphs.

    `culprit` is the pass, or for a kernel an op of the user's model that it must be charged with.
    """

    plant: Callable
    scan: str
    kind: str
    culprit: str


FAULTS = {}


def fault(scan, **blame):
    def register(plant):
        ((kind, culprit),) = blame.items()
        FAULTS[plant.__name__] = Fault(plant, scan, kind.removeprefix("in_"), culprit)
        return FAULTS[plant.__name__]

    return register


def around_pass(patch, name, wrapper):
    """Run `wrapper(run, graph, context)` in place of the pass, unless that is skipped.

    Another pass may still borrow its code then, and is not the one under test.
    """
    step = next(step for step in built_in_passes() if step.name == name)
    run = step.run

    def faulty(graph, context):
        return wrapper(run, graph, context) if step in context.passes else run(graph, context)

    patch.setitem(vars(step), "run", faulty)


def during(patch, name, owner, attribute, replacement):
    def wrapper(run, graph, context):
        with patch.context() as inner:
            inner.setattr(owner, attribute, replacement)
            return run(graph, context)

    around_pass(patch, name, wrapper)


def miswriting(patch, name, op, change):
    """While the pass runs, the `op` nodes that it builds go through `change(inputs, attrs)`."""
    build = Builder.ops

    def ops(b, built, /, *inputs, **attrs):
        if getattr(built, "name", built) == op:
            inputs, attrs = change(inputs, attrs)
        return build(b, built, *inputs, **attrs)

    during(patch, name, Builder, "ops", ops)


def misreading(patch, op, change):
    """The kernel for `op` sees the attributes that `change(attrs)` gives."""
    record = KERNELS[op]

    def faulty(k):
        with patch.context() as inner:
            inner.setattr(k.anchor, "attrs", {**k.anchor.attrs, **change(k.anchor.attrs)})
            record.generate(k)

    patch.setitem(KERNELS, op, replace(record, generate=faulty))


@fault("fold_scales.test_constants_move_into_the_weights", in_pass="fold_scales")
def dropped_bias(patch):
    miswriting(patch, "fold_scales", "Conv", lambda inputs, attrs: (inputs[:2], attrs))


@fault("simplify.test_it_is_applied:merge_transposes", in_pass="simplify")
def permutations_composed_backwards(patch):
    def inverted(inputs, attrs):
        cube = len(set(inputs[0].shape)) == 1  # Elsewhere the matcher would notice the shape.
        return inputs, {"perm": np.argsort(attrs["perm"]).tolist()} if cube else attrs

    miswriting(patch, "simplify", "Transpose", inverted)


@fault("channels_last.test_transposes_cancel_between_windowed_ops", in_pass="channels_last")
def slice_along_the_old_axis(patch):
    def unmoved(inputs, attrs):
        old = {name: [attrs[name][0], attrs[name][-1], *attrs[name][1:-1]] for name in attrs}
        return inputs, {**old, "shape": attrs["shape"]} if len(
            set(old["shape"][1:])
        ) == 1 else attrs

    miswriting(patch, "channels_last", "Slice", unmoved)


@fault("simplify.test_its_near_misses_stay_as_they_are:pad_into_conv", in_pass="simplify")
def edge_padding_taken_for_zeros(patch):
    check = simplify.require
    patch.setattr(simplify, "require", lambda ok, why: check(ok or "zeros" in why, why))


@fault("gelu.test_every_spelling_becomes_one_op", in_pass="gelu")
def tanh_form_taken_for_erf(patch):
    miswriting(patch, "gelu", "Gelu", lambda inputs, attrs: (inputs, {"approximate": "none"}))


@fault("hard_swish.test_near_misses_stay_as_they_are", in_pass="hard_swish")
def gate_of_any_slope(patch):
    check = activations.require
    patch.setattr(activations, "require", lambda ok, why: check(ok or "slope" in why, why))


@fault("layer_norm.test_near_misses_keep_what_differs", in_pass="layer_norm")
def means_over_different_axes(patch):
    check = layer_norm.require
    patch.setattr(layer_norm, "require", lambda ok, why: check(ok or "two means" in why, why))


@fault("fold_batch_norm.test_it_becomes_a_scale_and_a_shift", in_pass="fold_batch_norm")
def forgotten_epsilon(patch):
    def without(inputs, attrs):
        return [0 if isinstance(x, float) else x for x in inputs], attrs

    miswriting(patch, "fold_batch_norm", "Add", without)


@fault("common_subexpressions.test_near_misses_stay_as_they_are", in_pass="common_subexpressions")
def attributes_not_compared(patch):
    identity = folding.identity

    def blind(thing):
        return 0 if isinstance(thing, float) else identity(thing)

    during(patch, "common_subexpressions", folding, "identity", blind)


@fault("merge_projections.test_they_become_one_product", in_pass="merge_projections")
def weights_joined_in_the_wrong_order(patch):
    miswriting(patch, "merge_projections", "Concat", lambda inputs, attrs: (inputs[::-1], attrs))


@fault(
    "fuse_epilogues.test_it_ends_where_a_result_is_needed_or_changes_shape",
    in_pass="fuse_epilogues",
)
def fusion_across_a_second_consumer(patch):
    """The first reader of a product or a row op works in place, and the others see its result."""

    def wrapper(run, graph, context):
        current, nodes = {}, []
        for node in graph.nodes:
            nodes.append(node.with_inputs(current.get(value, value) for value in node.inputs))
            current.update(zip(node.outputs, nodes[-1].outputs, strict=True))
            source = node.inputs[0].node if node.op.name == "Relu" else None
            if source and not source.op.formula:
                current[source.output] = nodes[-1].output
        outputs = {name: current.get(value, value) for name, value in graph.outputs.items()}
        return run(graph.with_nodes(nodes, outputs), context)

    around_pass(patch, "fuse_epilogues", wrapper)


@fault("stacked_product", in_kernel="MatMul")
def missed_remainder_of_the_depth(patch):
    multiply = Tile.multiply

    def faulty(tile, *places, depth, **options):
        multiply(tile, *places, depth=depth - depth % 2, **options)

    patch.setattr(Tile, "multiply", faulty)


@fault("whole_norm", in_kernel="LayerNormalization")
def unmasked_remainder(patch):
    patch.setattr(rows, "masked", lambda span, value, otherwise: value)


@fault("whole_norm", in_kernel="LayerNormalization")
def default_epsilon(patch):
    misreading(patch, "LayerNormalization", lambda attrs: {"epsilon": 1e-5})


@fault("convolution", in_kernel="Conv")
def ignored_dilation(patch):
    for op in ("packed_conv", "depthwise_conv"):
        misreading(patch, op, lambda attrs: {"dilations": (1,) * len(attrs["dilations"])})


@fault("pooling", in_kernel="AveragePool")
def padding_left_out_of_the_divisor(patch):
    misreading(patch, "average_pool_nhwc", lambda attrs: {"count_include_pad": 0})


@fault("padded_pooling", in_kernel="MaxPool")
def maximum_that_starts_at_zero(patch):
    patch.setattr(window, "extreme", lambda dtype, highest: 0)


@fault("spelled_layer_norm", in_kernel="ReduceMean")
def mean_without_its_last_vector(patch):
    patch.setattr(reduction, "masked", lambda span, x, zero: x if span.mask is None else x * 0)


@fault("integer_division", in_kernel="Div")
def integers_divided_as_doubles(patch):
    divide, double = vector_math.divide, np.dtype(np.float64)

    def faulty(x, y):
        whole = x.dtype.kind == "i"
        return vector_math.cast(x.to(double) / y.to(double), x.dtype) if whole else divide(x, y)

    patch.setattr(vector_math, "divide", faulty)


@fault("attention", in_kernel="Softmax")
def masked_rows_left_as_nan(patch):
    misreading(patch, "attention", lambda attrs: {"zero_nan": False})


@fault("between_convolutions", in_kernels="Conv")
def memory_reused_too_early(patch):
    plan = block.plan_arena

    def hasty(tensors, estimate):
        return plan([replace(t, last=max(t.first, t.last - 1)) for t in tensors], estimate)

    patch.setattr(block, "plan_arena", hasty)
