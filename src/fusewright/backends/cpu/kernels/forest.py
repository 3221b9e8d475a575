"""Decision trees. A sample goes down several at once, so that their loads overlap."""

from __future__ import annotations

from functools import reduce

from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.vector import F64, I64, U32, Vec
from fusewright.backends.cpu.kernels.elements import element
from fusewright.backends.cpu.kernels.kernel import Kernel, per_task
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.ir import dims
from fusewright.ops.forest import AGGREGATES, TREES_AT_ONCE, stays_inside

TASK_SAMPLES = 64
TASK_FEATURES = 4096
"""The samples of a task stay in first-level cache while the trees pass by."""
_COMBINE = {
    "ReduceSum": Vec.__add__,
    "ReduceMin": vector_math.minimum,
    "ReduceMax": vector_math.maximum,
}


@kernel(
    "forest",
    dtypes=("float32", "float64"),
    accepts=lambda node: stays_inside(*node.inputs),
    finishes=False,
    half_operands="never",
    half_result=False,
)
def forest(k: Kernel) -> None:
    x, *tables = k.anchor.inputs
    columns, limits, children, weights, roots, depths = map(k.buffer, tables)
    columns, children, roots = (table.of(U32) for table in (columns, children, roots))
    result, aggregate = k.anchor.output, k.anchor.attrs["aggregate"]
    (samples, features), (leaves, targets) = x.shape, dims.static(tables[3].shape)
    most = dims.minimum(TASK_SAMPLES, per_task(TASK_FEATURES, 2 * features))
    ((first, count),) = k.blocks([samples], [most])
    lanes, combine = k.lanes_for(targets), _COMBINE[aggregate]
    width = dims.round_up(targets, lanes)
    signed, totals = k.scratch(x.dtype, most * 2 * features), k.scratch(F64, most * width)

    with k.loop(count) as sample:
        for span in k.spans(features):
            value = element(k, x, (first + sample, span.position), span)
            span.store(signed + (2 * sample * features + span.start), value)
            span.store(signed + ((2 * sample + 1) * features + span.start), -value)
        for span in k.spans(width, lanes=lanes):
            neutral = k.constant(AGGREGATES[aggregate][1], F64, lanes)
            (totals + (sample * width + span.start)).store(neutral)
    with k.loop(tables[-1].size) as group:
        depth = k.name((depths + group).load())
        with k.loop(count) as sample:
            row, starts = signed + 2 * sample * features, roots + group * TREES_AT_ONCE
            places = [k.variable((starts + i).load().to(I64)) for i in range(TREES_AT_ONCE)]
            with k.loop(depth):
                for place in places:
                    at = place.get()
                    yes = (row + (columns + at).load().to(I64)).load() <= (limits + at).load()
                    place.set((children + (at + at + yes.to(I64))).load())
            reached = [weights + place.get().call("umin", leaves - 1) * targets for place in places]
            for span in k.spans(targets, lanes=lanes):
                found = reduce(combine, (span.load(leaf + span.start) for leaf in reached))
                total = totals + (sample * width + span.start)
                total.store(combine(total.load(lanes), found.to(F64)))
    with k.loop(count) as sample:
        for span in k.spans(targets, lanes=lanes):
            total = totals + (sample * width + span.start)
            span.store(k.at(result, first + sample, span.start), total.load(lanes).to(result.dtype))
