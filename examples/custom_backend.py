"""A back end of your own, and its scan: a few ops in plain float32 NumPy.

Run it with `python examples/custom_backend.py`, or with pytest.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

import fusewright as fw
from fusewright.extend import Backend, Context, Executable

FUNCTIONS = {
    "Add": np.add,
    "MatMul": np.matmul,
    "Relu": lambda x: np.maximum(x, 0),
    "Transpose": lambda x, perm: x.transpose(perm).copy(),
}


class TinyBackend(Backend):
    name = "tiny"

    def prepare(self, graph: fw.Graph, *, threads: int, context: Context) -> Executable:
        if missing := set(graph.op_types()) - FUNCTIONS.keys():
            raise fw.FusewrightError(f"The tiny back end lacks {', '.join(sorted(missing))}.")

        def run(inputs: Sequence[Any]) -> list[Any]:
            values = {value: value.data for value in graph.constants}
            values.update(zip(graph.inputs, inputs, strict=True))
            for node in graph.nodes:
                operands = (values[value] for value in node.inputs)
                values[node.output] = FUNCTIONS[node.op.name](*operands, **node.attrs)
            return [np.array(values[value]) for value in graph.outputs.values()]

        return run


@st.composite
def networks(draw: st.DrawFn) -> fw.scan.Program:
    b = fw.scan.ProgramBuilder()
    y = b.data([draw(st.integers(0, 9)), draw(st.integers(1, 9))])
    for layer in draw(
        st.lists(st.sampled_from(["Linear", "Relu", "Transpose", "Erf"]), max_size=4)
    ):
        if layer == "Linear":
            width = draw(st.integers(1, 9))
            y = b.Add(b.MatMul(y, b.weights([y.shape[1], width])), b.weights([width]))
        else:
            y = b.Transpose(y, perm=[1, 0]) if layer == "Transpose" else b.op(layer, y)
    return b.program(y)


def test_tiny_backend() -> None:
    no_erf = fw.scan.Gap(
        lambda program, config: "Erf" in program.graph.op_types(),
        reason="not implemented",
        note="NumPy has no erf",
    )
    statistics = fw.scan.run(
        networks(),
        fw.scan.Config(backend=TinyBackend()),
        valid=lambda program: program.graph.nodes,
        gaps=[no_erf],
    )
    print(statistics)
    assert not statistics.closed_gaps


if __name__ == "__main__":
    test_tiny_backend()
