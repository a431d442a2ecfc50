"""`Dim`: integer expressions in one canonical form, with bounds.

A size is a plain `int` when it is known, and a `Dim` otherwise. A `Dim` is a polynomial whose
variables are atoms: symbols, and the divisions, remainders, minima and maxima that would not
simplify. `==` compares forms; `equal` and `at_most` compare values, and may answer None.
"""

from __future__ import annotations

import functools
import keyword
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

Bounds: TypeAlias = tuple[float, float]
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"

_cached = functools.lru_cache(maxsize=1 << 14)
_PROOF_DEPTH = 4  # case splits in one comparison


class Atom:
    """`serial` is 0 for the inputs' symbols, and counts up for those that inference makes."""

    __slots__ = ("_hash", "_key", "bounds", "kind", "name", "operands", "serial", "text")

    def __init__(
        self, kind: str, operands: tuple[Size, ...], bounds: Bounds, name: str = "", serial: int = 0
    ) -> None:
        self.kind, self.operands, self.bounds, self.name = kind, operands, bounds, name
        self.serial: int = max([serial, *map(newest, operands)])
        if kind == "symbol":
            self.text = name if name.isidentifier() and not keyword.iskeyword(name) else repr(name)
        elif kind in ("min", "max"):
            self.text = f"{kind}({', '.join(map(_text, operands))})"
        else:
            self.text = f"({_grouped(operands[0])}{kind}{_grouped(operands[1])})"
        self._key = (kind, operands, bounds, name, serial)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self._key == other._key

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text


class Dim:
    __slots__ = ("_hash", "bounds", "serial", "terms", "text")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self.serial: int = max(atom.serial for atoms, _ in terms for atom in atoms)
        parts = [_product_bounds([(k, k), *(a.bounds for a in atoms)]) for atoms, k in terms]
        self.bounds: Bounds = (sum(low for low, _ in parts), sum(high for _, high in parts))
        self.text = ""
        for atoms, k in sorted(terms, key=lambda term: (not term[0], term[1] < 0)):
            factors = [str(abs(k))] * (abs(k) != 1 or not atoms) + [atom.text for atom in atoms]
            sign = (" - " if k < 0 else " + ") if self.text else "-" * (k < 0)
            self.text += sign + "*".join(factors)

    @staticmethod
    def symbol(name: str, serial: int = 0) -> Dim:
        """Any size, zero included."""
        return _of_atom(Atom("symbol", (), (0, math.inf), name, serial))

    @property
    def atom(self) -> Atom | None:
        """The one atom that this is, if it is nothing more."""
        (atoms, k), *rest = self.terms
        return atoms[0] if k == 1 and len(atoms) == 1 and not rest else None

    def __str__(self) -> str:
        atom = self.atom
        if atom is None or atom.kind in ("min", "max"):
            return self.text
        return atom.name if atom.kind == "symbol" else self.text[1:-1]

    __repr__ = __str__

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Dim) and self.terms == other.terms)

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return _remainder(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _remainder(other, self)


Size: TypeAlias = int | Dim


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, Dim) else (size, size)


def newest(size: Size) -> int:
    """The serial of the last symbol in it that inference made, or 0."""
    return size.serial if isinstance(size, Dim) else 0


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def minimum(*sizes: Size) -> Size:
    return _extreme("min", sizes)


def maximum(*sizes: Size) -> Size:
    return _extreme("max", sizes)


def at_most(a: Size, b: Size) -> bool | None:
    if _never_negative(b - a, _PROOF_DEPTH):
        return True
    return False if _never_negative(a - b - 1, _PROOF_DEPTH) else None


def equal(a: Size, b: Size) -> bool | None:
    if a == b:
        return True
    answers = (at_most(a, b), at_most(b, a))
    return False if False in answers else True if all(answers) else None


def symbols(size: Size) -> Iterator[str]:
    for atoms, _ in _terms(size):
        for atom in atoms:
            if atom.kind == "symbol":
                yield atom.name
            for operand in atom.operands:
                yield from symbols(operand)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    def rebuilt(atom: Atom) -> Size:
        operands = tuple(substitute(operand, values) for operand in atom.operands)
        if atom.kind == "symbol":
            return values.get(atom.name, _of_atom(atom))
        if atom.kind in ("min", "max"):
            return _extreme(atom.kind, operands)
        return operands[0] // operands[1] if atom.kind == "//" else operands[0] % operands[1]

    return sum(k * product(map(rebuilt, atoms)) for atoms, k in _terms(size))


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Dim) else (((), size),) * (size != 0)


def _of_atom(atom: Atom) -> Dim:
    return Dim((((atom,), 1),))


def _of_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for atoms, k in terms:
        total[atoms] = total.get(atoms, 0) + k
    # Highest degree first: an order that multiplication keeps, as long division needs.
    kept = sorted(((m, k) for m, k in total.items() if k), key=lambda t: (-len(t[0]), t[0]))
    return Dim(tuple(kept)) if kept and kept[0][0] else total.get((), 0)


@_cached
def _add(a: Dim, b: Size) -> Size:
    return _of_terms(a.terms + _terms(b))


@_cached
def _multiply(a: Dim, b: Size) -> Size:
    return _of_terms((tuple(sorted(m + n)), j * k) for m, j in a.terms for n, k in _terms(b))


def _long_division(a: Size, b: Size) -> tuple[Size, Size]:
    """`q` and `r` with `a = q*b + r`, where b's leading term divides no term of `r`."""
    if b == 0:
        raise ZeroDivisionError("a size is divided by zero")
    lead, lead_k = _terms(b)[0]
    quotient: Size = 0
    for _ in range(64):
        term = next(
            (t for t in _terms(a) if not t[1] % lead_k and not Counter(lead) - Counter(t[0])), None
        )
        if term is None:
            break
        step = _of_terms(
            [(tuple(sorted((Counter(term[0]) - Counter(lead)).elements())), term[1] // lead_k)]
        )
        quotient, a = quotient + step, a - step * b
    if isinstance(b, int):
        whole = dict(_terms(a)).get((), 0) // b
        return quotient + whole, a - whole * b
    return quotient, a


@_cached
def _divide(a: Size, b: Size) -> Size:
    """A run that divides by zero fails, so a common factor may always be cancelled."""
    quotient, rest = _long_division(a, b)
    if rest == 0:
        return quotient
    if len(_terms(b)) > 1:
        quotient, rest = 0, a
    shared = functools.reduce(Counter.__and__, (Counter(m) for m, _ in _terms(rest) + _terms(b)))
    factor = _of_terms(
        [(tuple(sorted(shared.elements())), math.gcd(*(k for _, k in _terms(rest) + _terms(b))))]
    )
    if factor != 1:
        return quotient + _long_division(rest, factor)[0] // _long_division(b, factor)[0]
    if isinstance(b, int) and b > 0:
        for atoms, k in _terms(rest):  # (x//c + y)//b is (x + c*y)//(c*b)
            if k == 1 and len(atoms) == 1 and atoms[0].kind == "//":
                x, c = atoms[0].operands
                if isinstance(c, int) and c > 0:
                    return quotient + (x + c * (rest - _of_atom(atoms[0]))) // (c * b)
    (low, high), least = bounds(rest), bounds(b)[0]
    if isinstance(b, int) and b > 0:
        low, high = (bound if math.isinf(bound) else bound // b for bound in (low, high))
    elif least >= 0:
        low, high = min(low, 0), max(high, 0)
    else:
        low, high = -math.inf, math.inf
    return quotient + (int(low) if low == high else _of_atom(Atom("//", (rest, b), (low, high))))


@_cached
def _remainder(a: Size, b: Size) -> Size:
    rest = _long_division(a, b)[1]
    if isinstance(quotient := rest // b, int):
        return rest - quotient * b
    low, high = bounds(b)
    return _of_atom(Atom("%", (rest, b), (min(0, low + 1), max(0, high - 1))))


@_cached
def _extreme(kind: str, sizes: tuple[Size, ...]) -> Size:
    flat: set[Size] = set()
    for size in sizes:
        atom = size.atom if isinstance(size, Dim) else None
        flat.update(atom.operands if atom is not None and atom.kind == kind else [size])

    def beats(a: Size, b: Size) -> bool:
        return _never_negative(b - a if kind == "min" else a - b, _PROOF_DEPTH)

    kept: list[Size] = []
    for size in sorted(flat, key=lambda size: (len(_text(size)), _text(size))):
        if not any(beats(other, size) for other in kept):
            kept = [other for other in kept if not beats(size, other)] + [size]
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    choose = min if kind == "min" else max
    return _of_atom(Atom(kind, tuple(sorted(kept, key=_text)), (choose(lows), choose(highs))))


@_cached
def _never_negative(size: Size, depth: int) -> bool:
    low, high = bounds(size)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    for atoms, k in _terms(size):
        if len(atoms) != 1 or atoms[0].kind in ("symbol", "%"):
            continue
        atom = atoms[0]
        rest = size - k * _of_atom(atom)
        if atom.kind != "//":
            cases = (_never_negative(rest + k * operand, depth - 1) for operand in atom.operands)
            if all(cases) if (atom.kind == "min") == (k > 0) else any(cases):
                return True
        elif isinstance(c := atom.operands[1], int) and c > 0:
            # x - (c - 1) <= c*(x//c) <= x, and an integer above -1 is not negative.
            x = atom.operands[0] - (c - 1) * (k > 0)
            if _never_negative(c * rest + k * x + c - 1, depth - 1):
                return True
    return False


def _product_bounds(factors: list[Bounds]) -> Bounds:
    low, high = factors[0]
    for bound in factors[1:]:
        corners = [a * b if a and b else 0 for a in (low, high) for b in bound]
        low, high = min(corners), max(corners)
    return low, high


def _text(size: Size) -> str:
    return size.text if isinstance(size, Dim) else str(size)


def _grouped(size: Size) -> str:
    simple = size.atom is not None if isinstance(size, Dim) else size >= 0
    return _text(size) if simple else f"({_text(size)})"
