"""A language model's interface: which input and output is which, and how to step it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import attribute, operand, operator
from qwright.graph.walk import required_inputs
from qwright.kernels.formats import Array
from qwright.runtime.generate import index_bound
from qwright.runtime.readers.fitting import sizes_of
from qwright.runtime.readers.text import input_role
from qwright.runtime.session import Feed

_PER_TOKEN = ("ids", "mask", "positions", "types")
_TENSE = re.compile(r"(past|present)(_key_values)?")


@dataclass(frozen=True)
class Decoder:
    """Token ids go in, and logits [batch, the last positions, vocabulary] come out.

    A masked language model has the same interface as a decoder without a cache. Only a run tells
    them apart: see `verification.language.is_causal`.
    """

    ids: str
    logits: str
    cache: Mapping[str, str]  # for each input of the KV cache, the output that is fed back to it
    roles: Mapping[str, str]  # of each input
    sizes: Mapping[str, Sequence[int | None]]  # of each input, with None where one is open

    @classmethod
    def of(cls, model: ir.Model) -> "Decoder | None":
        """None if the model reads more than text, as a seq2seq decoder reads its encoder."""
        inputs = {str(value.name): value for value in required_inputs(model)}
        roles = {name: input_role(value) or "ids" for name, value in inputs.items()}
        unexplained = [inputs[name] for name, role in roles.items() if role == "ids"]
        if len(unexplained) != 1 or not all(_can_step(inputs[n], roles[n]) for n in inputs):
            return None
        (ids,) = unexplained
        if not (_is_tensor(ids, rank=2) and ids.dtype is not None and ids.dtype.is_integer()):
            return None
        past = [name for name, role in roles.items() if role == "cache"]
        rows = index_bound(ids)
        logits = next((v for v in model.graph.outputs if _is_logits(v, rows, bool(past))), None)
        if logits is None:
            return None
        others = [str(value.name) for value in model.graph.outputs if value is not logits]
        sizes = {name: sizes_of(value) for name, value in inputs.items()}
        return cls(str(ids.name), str(logits.name), _pairs(past, others), roles, sizes)

    @property
    def has_fixed_length(self) -> bool:
        return any(
            self.sizes[name][-1:] not in ([], [None])
            for name, role in self.roles.items()
            if role in _PER_TOKEN
        )

    def shortened(self, feed: Feed, tokens: int) -> Feed:
        """The feed's first tokens. The part of a mask that covers the cache stays."""
        dropped = feed[self.ids].shape[-1] - tokens
        if dropped <= 0 or self.has_fixed_length:
            return feed
        cut = dict(feed)
        for name, role in self.roles.items():
            if role in _PER_TOKEN:
                array = feed[name][..., :-dropped]
                is_square = role == "mask" and array.ndim > 2  # it has a row for each token
                cut[name] = np.ascontiguousarray(array[..., :tokens, :] if is_square else array)
        return cut

    def kept(self, feed: Feed) -> Array:
        """For each token, whether it is text and not padding."""
        ids = feed[self.ids]
        masks = (feed[name] for name, role in self.roles.items() if role == "mask")
        mask = next((m for m in masks if m.ndim == 2 and m.shape[1] >= ids.shape[1]), None)
        if mask is None:
            return np.ones(ids.shape, bool)
        return np.broadcast_to(mask[:, mask.shape[1] - ids.shape[1] :] != 0, ids.shape)

    def following(self, feed: Feed, outputs: Mapping[str, Any]) -> Feed:
        """The next step of greedy decoding: the likeliest token, with the cache fed back."""
        step = dict(feed)
        for name, role in self.roles.items():
            given = feed[name]
            match role:
                case "ids":
                    array = outputs[self.logits][:, -1:].argmax(-1)
                case "cache":
                    array = outputs[self.cache[name]]
                case "mask":
                    row = given[..., -1:, :] if given.ndim > 2 else given
                    array = np.concatenate([row, row[..., -1:]], axis=-1)
                case "positions":
                    array = given[..., -1:] + 1
                case "types":
                    array = given[..., -1:]
                case _:
                    array = np.ones_like(given)
            # Where a size is fixed, the oldest entries make way.
            sizes = self.sizes[name][: array.ndim]
            newest = tuple(slice(-size if size else None, None) for size in sizes)
            step[name] = np.asarray(array[newest], given.dtype, order="C")
        return step


def _can_step(value: ir.Value, role: str) -> bool:
    lacks_tokens = role in _PER_TOKEN and value.shape is not None and len(value.shape) == 0
    is_foreign = "encoder" in str(value.name) or not isinstance(value.type, ir.TensorType)
    return not (lacks_tokens or is_foreign)


def _is_tensor(value: ir.Value, rank: int) -> bool:
    has_rank = value.shape is None or len(value.shape) == rank
    return has_rank and isinstance(value.type, ir.TensorType)


def _is_logits(output: ir.Value, rows: int | None, has_cache: bool) -> bool:
    """Whether the output scores each of the `rows` of the embedding table."""
    name = str(output.name).lower()
    is_float = output.dtype is not None and output.dtype.is_floating_point()
    if not (is_float and _is_tensor(output, rank=3)) or re.search("hidden|embed|present", name):
        return False
    if rows and (width := _width(output)):
        is_ranked = output.shape is not None or has_cache
        return is_ranked and width > 1 and abs(width - rows) <= rows // 16  # one may be padded
    return "logits" in name and (has_cache or "vocab" in str(output.shape).lower())


def _width(output: ir.Value) -> int | None:
    """The size of the last axis, as stated or as the output projection's weight tells."""
    widths, node = sizes_of(output)[-1:], output.producer()
    if node is not None and operator(node) == "MatMul" and (weight := operand(node, 1)):
        widths += sizes_of(weight)[-1:]
    elif node is not None:
        widths.append(attribute(node, "N"))
    return next(filter(None, widths), None)


def _pairs(past: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Match a cache's inputs to its outputs by name, or else in order."""
    by_stem = {_TENSE.sub("", name): name for name in outputs}
    if all(_TENSE.sub("", name) in by_stem for name in past):
        return {name: by_stem[_TENSE.sub("", name)] for name in past}
    return dict(zip(past, outputs, strict=True)) if len(past) == len(outputs) else {}
