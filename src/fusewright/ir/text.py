"""Small pieces of text that listings and error messages share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fusewright.ir.dims import Atom, Size


def printable(name: str) -> str:
    """`name` with control characters escaped, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def show_shape(shape: Iterable[object]) -> str:
    return printable(f"[{', '.join(map(str, shape))}]")


def interval(low: int, high: int) -> str:
    return str(low) if low == high else f"{low} to {high}"


def show_size(size: Size, depth: int = 4) -> str:
    """A polynomial, with "..." for the atoms that lie more than `depth` levels down."""
    if isinstance(size, int):
        return str(size)
    text = ""
    for atoms, count in reversed(size.terms):
        parts = [str(abs(count))] if abs(count) != 1 or not atoms else []
        parts += [_show_atom(atom, depth) for atom in atoms]
        text += ("-" if count < 0 else "+") + "*".join(parts)
    return text.removeprefix("+")


def _show_atom(atom: Atom, depth: int) -> str:
    def operand(size: Size) -> str:
        bare = isinstance(size, int) or (size.atom and size.atom.kind == "symbol")
        return show_size(size, depth - 1) if bare else f"({show_size(size, depth - 1)})"

    if atom.kind == "symbol":
        return atom.name
    if depth == 0:
        return "..."
    if atom.kind == "floordiv":
        return f"({'//'.join(map(operand, atom.args))})"
    return f"{atom.kind}({', '.join(show_size(size, depth - 1) for size in atom.args)})"
