"""A compiled model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fusewright.backends.protocol import Executable
from fusewright.engine.admission import Admission, blame
from fusewright.ir.graph import Graph, Value
from fusewright.ir.op import DType
from fusewright.ops.evaluator import GuardError


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. A dynamic axis is a string; a shape of unknown rank is None."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None

    @classmethod
    def of(cls, name: str, value: Value) -> TensorInfo:
        shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
        return cls(name, value.dtype, shape if value.ranked else None)


class Engine:
    """A compiled model. Get one from `fusewright.compile`."""

    def __init__(self, graph: Graph, executable: Executable) -> None:
        self.graph = graph
        """The graph as it is executed."""
        self.inputs = [TensorInfo.of(value.name, value) for value in graph.inputs]
        self.outputs = [TensorInfo.of(name, value) for name, value in graph.outputs.items()]
        self._executable = executable
        self._admission = Admission(graph)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """New arrays for the outputs, in the model's order. Threads may call this at once."""
        arrays = self._admission.admit(inputs)
        try:
            return dict(zip(self.graph.outputs, self._executable(arrays), strict=True))
        except GuardError as error:
            raise blame(self.graph, arrays, error) from None

    def __repr__(self) -> str:
        return f"<Engine of {len(self.graph.nodes)} nodes, inputs {list(self.graph.inputs)}>"
