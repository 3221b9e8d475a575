"""Turning symbolic sizes into a Python function, for sizes that are worked out again and again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from fusewright.ir.dims import Atom, Size, terms_of


def evaluator(
    symbols: Sequence[Atom], sizes: Sequence[Size]
) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """A fast function from the values of `symbols` to those of `sizes`.

    The generated source holds only integers and numbered variables, never a name from a model.
    """
    names = {atom: f"v{number}" for number, atom in enumerate(symbols)}

    def source(size: Size) -> str:
        products = ("*".join([str(c), *(names[atom] for atom in m)]) for m, c in terms_of(size))
        return f"({'+'.join(products) or 0})"

    lines = [f"[{','.join(names.values())}] = values"]
    for atom in _atoms_in_order(sizes):
        if atom.kind != "symbol":
            args = [source(argument) for argument in atom.args]
            match atom.kind:
                case "floordiv":
                    text = f"{args[0]} // max({args[1]}, 1)"
                case "broadcast":
                    text = " ".join([*(f"{a} if {a} != 1 else" for a in args[:-1]), args[-1]])
                case kind:
                    text = f"{kind}({','.join(args)})"
            names[atom] = f"v{len(names)}"
            lines.append(f"{names[atom]} = {text}")
    lines.append(f"return ({''.join(source(size) + ',' for size in sizes)})")
    scope: dict[str, Callable[[Sequence[int]], tuple[int, ...]]] = {}
    exec("def sizes(values):\n " + "\n ".join(lines), scope)
    return scope["sizes"]


def _atoms_in_order(sizes: Iterable[Size]) -> Iterator[Atom]:
    """Every atom under `sizes`, once, each after the atoms in its own arguments."""
    seen: set[Atom] = set()

    def visit(size: Size) -> Iterator[Atom]:
        for atom in (atom for atoms, _ in terms_of(size) for atom in atoms):
            if atom not in seen:
                seen.add(atom)
                for argument in atom.args:
                    yield from visit(argument)
                yield atom

    for size in sizes:
        yield from visit(size)
