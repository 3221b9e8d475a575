"""Arithmetic on a graph's values, written with Python's operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Value
from fusewright.ops import adjoints, compose
from fusewright.ops.numpy_math import is_float


@dataclass(frozen=True)
class Ops:
    """A builder that takes and gives terms: `m.Exp(-x)` adds two nodes."""

    b: Builder

    def __getattr__(self, name: str) -> Callable[..., Term]:
        def add(*operands: Any, **attrs: Any) -> Term:
            values = (x.value if isinstance(x, Term) else x for x in operands)
            return Term(self, self.b.op(name, *values, **attrs))

        return add


def _operator(name: str, *, flipped: bool = False) -> Callable[[Term, Any], Term]:
    def apply(term: Term, other: Any) -> Term:
        return term.m.__getattr__(name)(*((other, term) if flipped else (term, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Term:
    m: Ops
    value: Value

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", flipped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", flipped=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__ = _operator("And")

    def __neg__(self) -> Term:
        return self.m.Neg(self)


def terms(b: Builder, *values: Value) -> list[Term]:
    return [Term(Ops(b), value) for value in values]


def on_terms(rule: Callable[..., Any]) -> Callable[..., list[Value | None]]:
    """A gradient rule from `rule(m, dy, y, *inputs)`, a function of terms.

    It computes in at least 32 bits, and may give gradients that are broadcast like their inputs.
    """

    def gradient(b: Builder, *values: Value, **attrs: Any) -> list[Value | None]:
        wide = [compose.widen(b, x) if is_float(x.dtype) else x for x in values]

        def fitted(dx: Value, x: Value) -> Value:
            if dx is wide[0] and x.type == values[0].type:
                return values[0]
            return compose.cast(b, adjoints.unbroadcast(b, dx, x.shape), x.dtype)

        found = rule(Ops(b), *terms(b, *wide), **attrs)
        each = found if type(found) is tuple else [found]
        return [term and fitted(term.value, x) for term, x in zip(each, values[2:], strict=True)]

    return gradient
