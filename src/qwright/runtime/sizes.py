"""Sizes to give a model's symbolic dims when there is no data to say what they should be."""

import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from qwright.runtime.data import fixed_size
from qwright.runtime.signature import InputRole, Signature

Dims = tuple[int | str, ...]


class Role(enum.Enum):
    BATCH = enum.auto()
    CHANNELS = enum.auto()
    PIXELS = enum.auto()
    PAST = enum.auto()  # the tokens in a decoder's cache
    TOTAL = enum.auto()  # those and the new ones together
    HEAD = enum.auto()  # the width of an attention head, which some caches leave open
    LENGTH = enum.auto()


@dataclass(frozen=True)
class _Guess:
    """Two sizes for each role. `step` sets the lengths apart, so that a mix-up of two shows."""

    batch: tuple[int, int] = (1, 2)
    length: tuple[int, int] = (32, 13)
    pixels: tuple[int, int] = (224, 96)
    past: tuple[int, int] = (3, 5)
    step: int = 0


# A model's inputs do not say which sizes it accepts, so these are tried in turn.
_GUESSES = (
    _Guess(step=1),
    _Guess(),
    _Guess(batch=(1, 1), pixels=(224, 256)),
    _Guess(length=(16, 24), pixels=(64, 224), past=(0, 0)),
    _Guess(length=(1, 1), pixels=(32, 32)),
    _Guess(batch=(1, 1), length=(16000, 8000), pixels=(512, 640)),
    _Guess(batch=(2, 3), length=(2, 3), pixels=(2, 3), past=(2, 3)),
    _Guess(batch=(1, 1), length=(1, 1), pixels=(1, 1), past=(1, 1)),
)
_HEAD_SIZES = (64, 128, 96, 80, 256, 32, 16)
_RANK = {InputRole.CACHE: 1, InputRole.MASK: 2}  # these take the symbols that others leave


def dims_of(value: ir.Value) -> Dims:
    """Unnamed dims on one axis are taken to be equal, which no model forbids."""
    if value.shape is None:
        return ("?0", "?1")
    return tuple(
        size if (size := fixed_size(dim)) is not None else getattr(dim, "value", None) or f"?{axis}"
        for axis, dim in enumerate(value.shape)
    )


def roles_of(inputs: Sequence[ir.Value], signature: Signature) -> dict[str, Role]:
    roles: dict[str, Role] = {}
    kinds = {value: signature.inputs[str(value.name)].role for value in inputs}
    has_cache = any(_is_cache(value, kind) for value, kind in kinds.items())
    for value in sorted(inputs, key=lambda value: _RANK.get(kinds[value], 0)):
        for axis, dim in enumerate(dims_of(value)):
            if isinstance(dim, str) and dim not in roles:
                roles[dim] = _role(value, kinds[value], dim, axis, has_cache)
    return roles


def guesses(
    roles: dict[str, Role], second: bool, empty_cache: bool = False
) -> Iterator[dict[str, int]]:
    """Sizes by symbol, most plausible first, for the first or the second of two samples."""
    lengths = [symbol for symbol, role in roles.items() if role is Role.LENGTH]
    heads = _HEAD_SIZES if Role.HEAD in roles.values() else _HEAD_SIZES[:1]
    preferred = [replace(guess, past=(0, 0)) for guess in _GUESSES] if empty_cache else []
    for guess, head in itertools.product([*preferred, *_GUESSES], heads):
        by_role = {
            Role.BATCH: guess.batch[second],
            Role.CHANNELS: 3,
            Role.PIXELS: guess.pixels[second],
            Role.PAST: guess.past[second],
            Role.TOTAL: guess.past[second] + guess.length[second],
            Role.HEAD: head,
            Role.LENGTH: guess.length[second],
        }
        sizes = {symbol: by_role[role] for symbol, role in roles.items()}
        yield sizes | {symbol: sizes[symbol] + guess.step * i for i, symbol in enumerate(lengths)}


def _is_cache(value: ir.Value, kind: InputRole) -> bool:
    return kind is InputRole.CACHE and len(dims_of(value)) >= 3


def _role(value: ir.Value, kind: InputRole, symbol: str, axis: int, has_cache: bool) -> Role:
    dims = dims_of(value)
    rank = len(dims)
    if "batch" in symbol.lower() or (axis == 0 and rank > 1):
        return Role.BATCH
    if "channel" in symbol.lower():
        return Role.CHANNELS
    if _is_cache(value, kind):
        return Role.HEAD if axis == 3 and isinstance(dims[2], str) else Role.PAST
    if has_cache and kind is InputRole.MASK:
        return Role.TOTAL
    return Role.PIXELS if rank == 4 else Role.LENGTH
