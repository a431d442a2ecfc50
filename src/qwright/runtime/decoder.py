"""A language model's interface: which input and output is which, and how to step it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.walk import required_inputs
from qwright.kernels.formats import Array
from qwright.runtime.session import Feed
from qwright.runtime.signature import InputRole, OutputRole, Signature

_PER_TOKEN = (InputRole.IDS, InputRole.MASK, InputRole.POSITIONS, InputRole.TYPES)
_STEPPED = (*_PER_TOKEN, InputRole.CACHE, InputRole.FLAG)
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
    signature: Signature

    @classmethod
    def of(cls, model: ir.Model, signature: Signature | None = None) -> "Decoder | None":
        """None if the model reads more than text, as a seq2seq decoder reads its encoder."""
        signature = signature or Signature.of(model)
        ids = signature.inputs_in(InputRole.IDS)
        logits = signature.outputs_in(OutputRole.TOKEN_LOGITS)
        if len(ids) != 1 or not logits or len(signature.inputs[ids[0]].sizes) not in (0, 2):
            return None
        if not all(
            _can_step(v, signature.inputs[str(v.name)].role) for v in required_inputs(model)
        ):
            return None
        others = [name for name in signature.outputs if name != logits[0]]
        return cls(
            ids[0], logits[0], cache_pairs(signature.inputs_in(InputRole.CACHE), others), signature
        )

    @property
    def roles(self) -> dict[str, InputRole]:
        return {name: one.role for name, one in self.signature.inputs.items()}

    @property
    def sizes(self) -> dict[str, Sequence[int | None]]:
        return {name: one.sizes for name, one in self.signature.inputs.items()}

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
                is_square = role is InputRole.MASK and array.ndim > 2  # it has a row for each token
                cut[name] = np.ascontiguousarray(array[..., :tokens, :] if is_square else array)
        return cut

    def kept(self, feed: Feed) -> Array:
        """For each token, whether it is text and not padding."""
        ids = feed[self.ids]
        kept = self.signature.kept_inside(ids.shape, feed)
        return np.ones(ids.shape, bool) if kept is None else kept.reshape(ids.shape)

    def following(self, feed: Feed, outputs: Mapping[str, Any]) -> Feed:
        """The next step of greedy decoding: the likeliest token, with the cache fed back."""
        step = dict(feed)
        for name, role in self.roles.items():
            given = feed[name]
            match role:
                case InputRole.IDS:
                    array = outputs[self.logits][:, -1:].argmax(-1)
                case InputRole.CACHE:
                    array = outputs[self.cache[name]]
                case InputRole.MASK:
                    row = given[..., -1:, :] if given.ndim > 2 else given
                    array = np.concatenate([row, row[..., -1:]], axis=-1)
                case InputRole.POSITIONS:
                    array = given[..., -1:] + 1
                case InputRole.TYPES:
                    array = given[..., -1:]
                case _:
                    array = np.ones_like(given)
            # Where a size is fixed, the oldest entries make way.
            sizes = self.sizes[name][: array.ndim]
            newest = tuple(slice(-size if size else None, None) for size in sizes)
            step[name] = np.asarray(array[newest], given.dtype, order="C")
        return step


def _can_step(value: ir.Value, role: InputRole) -> bool:
    lacks_tokens = role in _PER_TOKEN and value.shape is not None and len(value.shape) == 0
    is_foreign = "encoder" in str(value.name) or not isinstance(value.type, ir.TensorType)
    return role in _STEPPED and not (lacks_tokens or is_foreign)


def cache_pairs(past: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Match a cache's inputs to its outputs by name, or else in order."""
    by_stem = {_TENSE.sub("", name): name for name in outputs}
    if all(_TENSE.sub("", name) in by_stem for name in past):
        return {name: by_stem[_TENSE.sub("", name)] for name in past}
    return dict(zip(past, outputs, strict=True)) if len(past) == len(outputs) else {}
