"""Seeded inputs for a model that comes without data."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.walk import required_inputs
from qwright.kernels.formats import FORMATS, Array, Integer
from qwright.report import InputError
from qwright.runtime.data import describe
from qwright.runtime.session import Feed
from qwright.runtime.signature import InputRole, Sense, Signature
from qwright.runtime.sizes import Role, dims_of, guesses, roles_of

MAX_GENERATED_BYTES = 1 << 30  # for one sample

_PLAIN, _POSITIVE, _WIDE = (0, 1), 2, 3  # what each sample's floats are like
_SPECIAL_IDS = (1, 2, -1, 0, 3, -2)  # the likeliest to end a text first
_FEWEST_WORDS = 256  # a shorter table has no rows that random ids would miss for long


class Generator:
    """Each sample comes as candidates of different sizes. The first that the model runs is used."""

    def __init__(
        self, model: ir.Model, signature: Signature | None = None, *, empty_cache: bool = False
    ) -> None:
        self._signature = signature or Signature.of(model)
        self._empty_cache = empty_cache  # if the model runs with one
        self._inputs = required_inputs(model)
        self._roles = roles_of(self._inputs, self._signature)
        if (size := self._bytes(dict.fromkeys(self._roles, 1))) > MAX_GENERATED_BYTES:
            largest = max(self._inputs, key=lambda v: math.prod(self._shape(v, {})))
            raise InputError(
                f"Generated inputs would take {size / 2**30:,.1f} GiB ({describe(largest)}), past"
                f" the limit of {MAX_GENERATED_BYTES >> 30} GiB. Give --data, or --no-verify."
            )

    def samples(self, *, stress: bool) -> list[Iterator[Feed]]:
        """With `stress`, one more sample has values wide enough to reach clamps and saturation."""
        return [self._candidates(index) for index in (*_PLAIN, _POSITIVE, *[_WIDE] * stress)]

    def _candidates(self, index: int) -> Iterator[Feed]:
        tried = []
        for sizes in guesses(self._roles, second=index % 2 == 1, empty_cache=self._empty_cache):
            if sizes not in tried and self._bytes(sizes) <= MAX_GENERATED_BYTES:
                tried.append(sizes)
                rng = np.random.default_rng(index)
                yield {str(v.name): self._value(v, sizes, index, rng) for v in self._inputs}

    def _shape(self, value: ir.Value, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in dims_of(value))

    def _bytes(self, sizes: dict[str, int]) -> int:
        return sum(
            math.prod(self._shape(value, sizes)) * _element_type(value).numpy().itemsize
            for value in self._inputs
        )

    def _size_of(self, role: Role, sizes: dict[str, int], default: int) -> int:
        return next((sizes[s] for s, found in self._roles.items() if found is role), default)

    def _value(
        self, value: ir.Value, sizes: dict[str, int], index: int, rng: np.random.Generator
    ) -> Any:
        shape, dtype = self._shape(value, sizes), _element_type(value)
        given = self._signature.inputs[str(value.name)]
        if dtype == ir.DataType.STRING:
            array = rng.choice(["one", "two", "three words here"], shape)
        elif given.role is InputRole.MASK and shape:
            array = np.ones(shape, bool)
            if index % 2 and len(shape) > 1:  # padding at the end of every row but the first
                array[1:, ..., shape[-1] - shape[-1] // 4 :] = False
            array = (given.sense or Sense.ONE_KEEPS).mask_for(array)
        elif dtype == ir.DataType.BOOL:
            array = (
                rng.integers(2, size=shape) if math.prod(shape) > 1 else np.full(shape, index % 2)
            )
        elif not dtype.is_integer():
            array = _floats(shape, index, rng)
        elif given.role is InputRole.POSITIONS and shape:
            positions = self._size_of(Role.PAST, sizes, 0) + np.arange(shape[-1])
            array = np.broadcast_to(positions % (given.table_rows or 2**31), shape)
        elif (bound := given.table_rows) is not None:
            array = rng.integers(min(bound, np.iinfo(dtype.numpy()).max), size=shape)
        elif given.role is InputRole.LENGTHS:
            array = np.full(shape, self._size_of(Role.LENGTH, sizes, 1))
        elif dtype.bitwidth <= 16 and isinstance(codes := FORMATS[dtype.numpy()], Integer):
            array = rng.integers(codes.lowest, codes.highest + 1, size=shape)
        else:  # perhaps a count, a size or an index: small numbers suit them all
            array = rng.integers(2, size=shape) + (math.prod(shape) == 1)
        tensor = np.asarray(array).astype(dtype.numpy(), order="C", copy=False)
        return [tensor, tensor.copy()] if isinstance(value.type, ir.SequenceType) else tensor


def with_special_tokens(signature: Signature, feed: Feed) -> Feed | None:
    """Vocabularies keep their markers at either end, where random ids seldom fall.

    Those few tokens often have by far the loudest activations.
    """
    changed = {}
    for name in signature.inputs_in(InputRole.IDS):
        bound = signature.inputs[name].table_rows or 0
        if bound >= _FEWEST_WORDS and (ids := np.array(feed[name])).ndim:
            special = (np.array(_SPECIAL_IDS) % bound)[: ids.shape[-1]]
            ids[..., ids.shape[-1] - len(special) :] = special[::-1]
            changed[name] = ids
    return {**feed, **changed} if changed else None


def _element_type(value: ir.Value) -> ir.DataType:
    declared: Any = value.type
    while isinstance(declared, ir.SequenceType | ir.OptionalType):
        declared = declared.elem_type
    known = isinstance(declared, ir.TensorType) and declared.dtype != ir.DataType.UNDEFINED
    return ir.DataType(declared.dtype) if known else ir.DataType.FLOAT


def _floats(shape: tuple[int, ...], index: int, rng: np.random.Generator) -> Array:
    if index == _POSITIVE or (math.prod(shape) == 1 and index != _WIDE):  # a rate, or a Log's input
        return np.asarray(0.5 + rng.random(shape, np.float32))
    return np.asarray(rng.standard_normal(shape, np.float32) * (8 if index == _WIDE else 1))
