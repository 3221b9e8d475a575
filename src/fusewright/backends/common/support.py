"""Which nodes run on generated kernels, and how they fuse. All of it follows from the records."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable

from fusewright.backends.common.records import KernelRecords, NoKernelFormError
from fusewright.backends.common.storage import concatenates_in_place
from fusewright.ir.graph import Graph, Node, identity
from fusewright.ir.op import DType
from fusewright.ir.rebuild import inline
from fusewright.ops.delegated import ENGINE
from fusewright.ops.fused import is_group
from fusewright.passes.fusion import Fusion

_VERDICTS_KEPT = 4096


class Support(Fusion):
    """`write_formula` writes the code of an elementwise node, only to see whether it can."""

    def __init__(
        self,
        kernels: KernelRecords,
        has_registers_for: Callable[[DType], bool],
        write_formula: Callable[[Node], object],
    ) -> None:
        self._kernels, self._has_registers_for = kernels, has_registers_for
        self._write_formula = write_formula
        self._verdicts: dict[Hashable, bool] = {}

    def is_native(self, node: Node) -> bool:
        """Whether a kernel can run `node`, once it is lowered."""
        values = (*node.inputs, *node.outputs)
        if not all(value.ranked and self._has_registers_for(value.dtype) for value in values):
            return False
        if node.op.formula:
            kind = node.op, *(value.dtype for value in values), identity(tuple(node.attrs.items()))
            if (verdict := self._verdicts.get(kind)) is None:
                if len(self._verdicts) >= _VERDICTS_KEPT:
                    self._verdicts.clear()
                verdict = self._verdicts[kind] = self._try_formula(node)
            return verdict
        record = self._kernels.get(node.op.name)
        known = record.takes(node) if record else is_group(node) or node.op.index
        return bool(known) and all(self.is_native(x) for body in node.bodies for x in body.nodes)

    def _try_formula(self, node: Node) -> bool:
        """Any other error than `NoKernelFormError` is a bug, unless the formula is a user's."""
        try:
            self._write_formula(node)
        except NoKernelFormError:
            return False
        except (AttributeError, TypeError) as error:
            if node.op.formula.__module__.startswith("fusewright."):
                raise
            warnings.warn(
                f"The op {node.op.name!r} runs in NumPy, as its formula fails in a kernel: {error}",
                stacklevel=1,
            )
            return False
        return True

    def expand_others(self, graph: Graph) -> Graph:
        """`graph` with each node that has no kernel replaced by its definition, if it has one."""
        return inline(graph, lambda n: not self.is_native(n) and n.op is not ENGINE, fold=True)

    def admits(self, node: Node) -> bool:
        return self.is_native(node) and not concatenates_in_place(node)

    def fuses_attention(self, dtype: DType) -> bool:
        return dtype.name in self._kernels["attention"].dtypes

    def is_anchor(self, node: Node) -> bool:
        return bool(node.op.family and node.op.name in self._kernels)

    def finishes(self, anchor: Node) -> bool:
        return self._kernels[anchor.op.name].finishes

    def loads(self, anchor: Node, position: int, node: Node) -> bool:
        return self._kernels[anchor.op.name].loads(anchor, position, node)

    def stores_input(self, anchor: Node) -> bool:
        return self._kernels[anchor.op.name].stores_input
