"""A compiled graph as plain data, which holds no address and so can be stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fusewright.ir.dims import Atom, Size
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Array

SHAPES_KEPT = 256
"""How many input shapes an engine remembers its checks and its plans for."""


@dataclass(frozen=True)
class KernelInfo:
    node: Node
    flops: Size
    lookups: tuple[Node, ...]
    """The Gather nodes whose indices the kernel checks, reading the outer graph's values."""


@dataclass(frozen=True)
class Region:
    """Consecutive nodes that run in one call. `code` is a record of the back end's own."""

    code: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    kernels: tuple[KernelInfo, ...]
    """A branch or a loop counts as one. Only the last can define symbols."""
    caches: tuple[tuple[int, int], ...] = ()
    """The inputs that may be `Lent`, each with the output that it then grows into."""


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Region | Node, ...]
    """In execution order. A node runs in Python."""
    bodies: Mapping[Graph, Schedule]
    """For the graphs that are nested in those nodes."""
    graph: Graph
    typical: Mapping[Atom, int]
    """The likely value of each symbol."""


class BadIndexError(Exception):
    """Lookup number `lookup` of a region's kernel number `kernel` met an index out of range."""

    def __init__(self, kernel: int, lookup: int, index: int, size: int) -> None:
        super().__init__()
        self.kernel, self.lookup, self.index, self.size = kernel, lookup, index, size


class LoadedRegion(Protocol):
    """A region's code, ready to run. It may be called from several threads at once."""

    symbols: list[Atom]
    """Those whose values each method takes as `sizes`, in order."""

    def __call__(
        self, inputs: Sequence[Array], sizes: tuple[int, ...], seconds: list[float] | None = None
    ) -> list[Array]:
        """`inputs` must be contiguous, aligned and of the shapes that `sizes` imply.

        With `seconds`, the time of each kernel is appended to it.
        """

    def warm_up(self, sizes: tuple[int, ...]) -> None:
        """Do now what would otherwise slow a first run at `sizes`."""


class Residence:
    """Where a back end's arrays may live, besides in NumPy. This one knows no such place."""

    def adopt(self, given: object) -> Any:
        """A view of another library's array if it lives there, and otherwise None."""
        return None

    def holds(self, array: object) -> bool:
        return False

    def take_in(self, array: Any) -> Any:
        """`array` as one that lives there."""
        return array


HOST = Residence()
