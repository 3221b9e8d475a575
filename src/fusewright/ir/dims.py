"""Symbolic integers: canonical polynomials over symbols, floor-division, min, max and broadcast.

Arithmetic returns a plain `int` whenever the result is constant, so `isinstance(size, int)` asks
whether a size is static. `==` compares canonical forms: true means equal for every input, false
means only that equality could not be proved. The same algebra describes tensor shapes and the
index arithmetic inside kernels.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Literal, TypeAlias, overload

from fusewright.ir.limits import MAX_DEGREE, MAX_DEPTH, MAX_TERMS, LimitError
from fusewright.ir.text import show_size

Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "tuple[Size, ...]"
Bounds: TypeAlias = tuple[int, int]
Monomial: TypeAlias = "tuple[Atom, ...]"
Kind: TypeAlias = Literal["symbol", "floordiv", "min", "max", "broadcast"]

MAX_SIZE = 2**31 - 1
"""The longest that a dynamic axis may be."""


@dataclass(frozen=True, order=True)
class Atom:
    """A factor that polynomial arithmetic cannot look into. `key` digests its structure."""

    key: int
    kind: Kind = field(compare=False)
    args: tuple[Size, ...] = field(compare=False)
    bounds: Bounds = field(compare=False)
    name: str = field(compare=False, default="")

    def __hash__(self) -> int:
        return self.key

    @cached_property
    def depth(self) -> int:
        inner = (atom for size in self.args for atoms, _ in terms_of(size) for atom in atoms)
        return max((atom.depth + 1 for atom in inner), default=0)

    @cached_property
    def symbols(self) -> frozenset[Atom]:
        return frozenset([self]) if self.kind == "symbol" else symbols_of(self.args)

    @property
    def dim(self) -> Dim:
        return Dim((((self,), 1),))


class Dim:
    """A polynomial that is not constant: sorted (monomial, coefficient) terms."""

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms

    @cached_property
    def key(self) -> int:
        return _digest([([atom.key for atom in atoms], factor) for atoms, factor in self.terms])

    @cached_property
    def symbols(self) -> frozenset[Atom]:
        return frozenset().union(*[atom.symbols for atoms, _ in self.terms for atom in atoms])

    @cached_property
    def bounds(self) -> Bounds:
        least = most = 0
        for atoms, factor in self.terms:
            low = high = factor
            for atom in atoms:
                a, b = atom.bounds
                low, *_, high = sorted([low * a, low * b, high * a, high * b])
            least, most = least + low, most + high
        return least, most

    @property
    def atom(self) -> Atom | None:
        """The atom that this polynomial consists of, if it is nothing more."""
        (atoms, factor), *others = self.terms
        return atoms[0] if not others and factor == 1 and len(atoms) == 1 else None

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if type(other) is not int:
            return from_terms([*self.terms, *terms_of(other)])
        atoms, constant = self.terms[0]  # A constant term sorts first.
        rest, total = (self.terms, other) if atoms else (self.terms[1:], constant + other)
        return Dim((((), total), *rest) if total else rest)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Dim):
            factor = operator.index(other)
            return Dim(tuple([(atoms, c * factor) for atoms, c in self.terms])) if factor else 0
        degree = sum(max(len(atoms) for atoms, _ in size.terms) for size in (self, other))
        if degree > MAX_DEGREE or len(self.terms) * len(other.terms) > MAX_TERMS:
            raise LimitError("A size is a product of too many dynamic sizes")
        pairs = itertools.product(self.terms, other.terms)
        return from_terms((tuple(sorted(a + b)), p * q) for (a, p), (b, q) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return mod(other, self)

    def __repr__(self) -> str:
        return show_size(self)


def symbol(name: str, low: int = 0, high: int = MAX_SIZE) -> Dim:
    """An unknown between `low` and `high`. Equal arguments give the same unknown."""
    return Atom(_digest((name, low, high)), "symbol", (), (low, high), name).dim


_serial = itertools.count()


def fresh(low: int = 0, high: int = MAX_SIZE) -> Dim:
    """An unknown that differs from every other."""
    return symbol(f"?{next(_serial)}", low, high)


def symbol_in(size: object) -> Atom | None:
    """The symbol that `size` is, if it is a bare one."""
    atom = size.atom if isinstance(size, Dim) else None
    return atom if atom and atom.kind == "symbol" else None


def symbols_of(sizes: Iterable[object]) -> frozenset[Atom]:
    return frozenset().union(*[size.symbols for size in sizes if isinstance(size, Dim)])


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Dim):
        return size.terms
    return (((), operator.index(size)),) if size else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    kept = tuple(sorted([term for term in total.items() if term[1]]))
    return Dim(kept) if kept and kept[-1][0] else total.get((), 0)


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, Dim) else (size, size)


def within(size: Size, low: int, high: int | None = None) -> Size:
    """`size`, with the caller's knowledge of its range added to what can be derived."""
    if not isinstance(size, Dim):
        return size
    least, most = size.bounds
    narrowed = Dim(size.terms)
    narrowed.__dict__["bounds"] = max(least, low), most if high is None else min(most, high)
    return narrowed


def proves_at_most(a: Size, b: Size) -> bool:
    """Whether a <= b for every value of the symbols."""
    if bounds(a)[1] <= bounds(b)[0] or bounds(b - a)[0] >= 0:
        return True
    return b in _args_if(a, "min") or a in _args_if(b, "max")


def prod(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)


def is_static(shape: Iterable[Size]) -> bool:
    return not any(isinstance(size, Dim) for size in shape)


def static(shape: Iterable[Size]) -> tuple[int, ...]:
    """`shape`, which must hold no symbols, as plain integers."""
    return tuple(operator.index(size) for size in shape)  # type: ignore[arg-type]


def minimum(a: Size, b: Size) -> Size:
    if proves_at_most(a, b):
        return a
    if proves_at_most(b, a):
        return b
    (p, q), (r, s) = bounds(a), bounds(b)
    return _unordered("min", [a, b], (min(p, r), min(q, s)))


def maximum(a: Size, b: Size) -> Size:
    if proves_at_most(b, a):
        return a
    if proves_at_most(a, b):
        return b
    (p, q), (r, s) = bounds(a), bounds(b)
    return _unordered("max", [a, b], (max(p, r), max(q, s)))


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def is_zero(size: Size) -> Size:
    """1 where `size` is 0, and 0 elsewhere."""
    return 1 - minimum(within(maximum(size, -size), 0), 1)


def may_be_one(size: Size) -> bool:
    low, high = bounds(size)
    return low <= 1 <= high and math.gcd(*(factor for _, factor in terms_of(size))) == 1


def broadcast(a: Size, b: Size) -> Size:
    """The length of two axes broadcast together, given that they are equal or one is 1."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for first, second in ((a, b), (b, a)):
        if isinstance(first, int):
            return first
        if isinstance(second, Dim) and _covers(first, second):
            return first
    parts = {part for size in (a, b) for part in _args_if(size, "broadcast") or (size,)}
    return _unordered("broadcast", parts, (0, max(bounds(a)[1], bounds(b)[1])))


def _covers(a: Dim, b: Dim) -> bool:
    """Whether `a` is 1 only when `b` is."""
    if not may_be_one(a):
        return True
    name = symbol_in(a)
    return name is not None and substitute(b, {name: 1}) == 1


def ceildiv(a: Size, b: Size) -> Size:
    return floordiv(a + b - 1, b)


@overload
def round_up(size: int, multiple: int) -> int: ...
@overload
def round_up(size: Size, multiple: Size) -> Size: ...
def round_up(size: Size, multiple: Size) -> Size:
    """The least multiple of `multiple` that is not below `size`."""
    return ceildiv(size, multiple) * multiple


def mod(a: Size, b: Size) -> Size:
    rest = a - b * floordiv(a, b)
    return within(rest, 0, bounds(b)[1] - 1) if bounds(b)[0] > 0 else rest


def floordiv(a: Size, b: Size) -> Size:
    """a / b rounded down. A symbolic divisor must not be negative; one of 0 counts as 1."""
    if isinstance(b, Dim):
        return _divide_by_dim(a, b)
    if b < 0:
        return floordiv(-a, -b)
    if b <= 1 or not isinstance(a, Dim):
        return a // b if b > 1 else a
    low, high = a.bounds
    if low // b == high // b:
        return low // b
    whole = from_terms((m, c // b) for m, c in a.terms if not m or c % b == 0)
    if not _stays_small(a - whole * b, a):
        whole = 0
    return within(whole + _divide_remainder(a - whole * b, b), low // b, high // b)


def _stays_small(part: Size, whole: Size) -> bool:
    """Whether some terms of `whole` are safe to divide by themselves in 64 bits.

    Terms that cancel, as those of a remainder do, can each be far larger than their sum, and
    would grow with every further division.
    """
    cancels = any(m and c < 0 for m, c in terms_of(whole))
    return not cancels or all(a.kind == "symbol" for m, _ in terms_of(part) for a in m)


def _divide_remainder(a: Size, b: int) -> Size:
    low, high = bounds(a)
    if low // b == high // b:
        return low // b
    terms = terms_of(a)
    # (g * A + B) // (g * m) is A // m, as long as 0 <= B < g.
    for common in sorted({math.gcd(c, b) for m, c in terms if m} - {1}, reverse=True):
        coarse = from_terms((m, c // common) for m, c in terms if not m or c % common == 0)
        least, most = bounds(a - coarse * common)
        if least >= 0 and most < common:
            return floordiv(coarse, b // common)
    constant = dict(terms).get((), 0)
    match _args_if(a - constant, "floordiv"):
        case (inner, int(divisor)):
            return floordiv(inner + constant * divisor, b * divisor)
    return _atom("floordiv", (a, b), (low // b, high // b))


def _divide_by_dim(a: Size, b: Dim) -> Size:
    def leading(size: Size) -> tuple[Monomial, int]:
        return max(terms_of(size), key=lambda term: (len(term[0]), term[0]))

    if len(b.terms) == 1:
        quotient = from_terms(filter(None, (_divide_term(t, b.terms[0]) for t in terms_of(a))))
        rest = a - quotient * b
    else:
        quotient, rest = 0, a
        while rest != 0 and (step := _divide_term(leading(rest), leading(b))):
            quotient, rest = quotient + from_terms([step]), rest - from_terms([step]) * b
    if rest != 0 and (len(b.terms) > 1 or not _stays_small(rest, a)):
        quotient, rest = 0, a
    low, high = bounds(rest)
    if rest == 0 or (low >= 0 and high < b.bounds[0]):
        return quotient
    for atom in b.terms[0][0]:
        if all(atom in atoms for atoms, _ in (*terms_of(rest), *b.terms)):
            return quotient + floordiv(floordiv(rest, atom.dim), floordiv(b, atom.dim))
    return quotient + _atom("floordiv", (rest, b), (min(low, 0), max(high, 0)))


def _divide_term(a: tuple[Monomial, int], b: tuple[Monomial, int]) -> tuple[Monomial, int] | None:
    atoms = list(a[0])
    for atom in b[0]:
        if atom not in atoms:
            return None
        atoms.remove(atom)
    return None if a[1] % b[1] else (tuple(atoms), a[1] // b[1])


_COMBINE: dict[Kind, Callable[[Size, Size], Size]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    """`size` with symbols replaced, simplified again."""
    done: dict[Atom, Size] = {}

    def of_atom(atom: Atom) -> Size:
        if atom.kind == "symbol":
            return values.get(atom, atom.dim)
        if atom not in done:
            done[atom] = reduce(_COMBINE[atom.kind], map(of_size, atom.args))
        return done[atom]

    def of_size(size: Size) -> Size:
        if not isinstance(size, Dim) or not any(name in values for name in size.symbols):
            return size
        return sum(factor * prod(map(of_atom, atoms)) for atoms, factor in size.terms)

    return of_size(size)


def evaluate(size: Size, values: Mapping[Atom, int]) -> int:
    """The value of `size`, all of whose symbols must be in `values`."""
    if (name := symbol_in(size)) is not None:
        return values[name]
    result = substitute(size, values)
    if isinstance(result, Dim):
        raise KeyError(f"no value for {result}")
    return result


def _digest(parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest())


def _atom(kind: Kind, args: tuple[Size, ...], limits: Bounds) -> Dim:
    keys = [[size.key] if isinstance(size, Dim) else int(size) for size in args]
    atom = Atom(_digest((kind, keys)), kind, args, limits)
    if atom.depth > MAX_DEPTH:
        raise LimitError(f"A dynamic size is rounded or clamped over {MAX_DEPTH} times in a row")
    return atom.dim


def _unordered(kind: Kind, args: Iterable[Size], limits: Bounds) -> Dim:
    ordered = sorted(args, key=lambda size: size.key if isinstance(size, Dim) else 1 << 128)
    return _atom(kind, tuple(ordered), limits)


def _args_if(size: Size, kind: Kind) -> tuple[Size, ...]:
    atom = size.atom if isinstance(size, Dim) else None
    return atom.args if atom and atom.kind == kind else ()
