"""Generate as a client does: the encoder once, and then the decoder token by token on its cache.

A text is a feed for `joining.teacher_forced`: the encoder's inputs, and the decoder's for all its
tokens at once.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from qwright.graph.walk import required_inputs
from qwright.kernels.formats import Array
from qwright.runtime.decoder import cache_pairs
from qwright.runtime.decoding import Decoding
from qwright.runtime.readers.text import empty_cache
from qwright.runtime.session import Feed
from qwright.runtime.signature import InputRole, OutputRole, Sense, Signature

Run: TypeAlias = Callable[[Feed], dict[str, Any]]
DECODER = "decoder_"  # before the names of its inputs in a text, if there is an encoder


@dataclass(frozen=True)
class Interface:
    """Of one decoder graph."""

    inputs: Mapping[str, ir.Value]
    signature: Signature
    ids: str
    logits: str

    @staticmethod
    def of(model: ir.Model) -> "Interface | None":
        """None unless any number of tokens go in, and nothing that a client would not know."""
        signature = Signature.of(model)
        ids, logits = (
            signature.inputs_in(InputRole.IDS),
            signature.outputs_in(OutputRole.TOKEN_LOGITS),
        )
        foreign = (InputRole.IMAGE, InputRole.SOUND, InputRole.VALUES, InputRole.LENGTHS)
        if len(ids) != 1 or not logits or any(x.role in foreign for x in signature.inputs.values()):
            return None
        inputs = {str(value.name): value for value in required_inputs(model)}
        is_batched = len(signature.inputs[ids[0]].sizes) == 2
        return Interface(inputs, signature, ids[0], logits[0]) if is_batched else None

    def role(self, name: str) -> InputRole:
        return self.signature.inputs[name].role

    def is_of_encoder(self, name: str) -> bool:
        return "encoder" in name and self.role(name) in (InputRole.ENCODER_STATE, InputRole.MASK)

    @property
    def cache(self) -> list[str]:
        return self.signature.inputs_in(InputRole.CACHE)

    def typed(self, name: str, array: Any) -> Array:
        dtype = self.inputs[name].dtype
        return np.asarray(array, dtype.numpy() if dtype else None, order="C")


@dataclass(frozen=True)
class Generation:
    """`first` takes the prompt, and `later` each token after it. They may be one graph."""

    first: Interface
    later: Interface
    decoding: Decoding
    encoder: Signature | None = None

    @property
    def prefix(self) -> str:
        return "" if self.encoder is None else DECODER

    @property
    def ids(self) -> str:
        return self.prefix + self.first.ids

    def prompt_of(self, sample: Feed) -> Feed:
        """Return the text that generation starts from. Without an encoder, it is the sample."""
        if self.encoder is None:
            return sample
        batch = len(next(iter(sample.values())))
        return self._with_tokens(sample, np.full((batch, 1), self.decoding.start))

    def text_of(self, ids: Array) -> Feed:
        """Return the text with these tokens, for a decoder without an encoder."""
        text: Feed = {}
        for length in range(1, ids.shape[1] + 1):
            text = self._with_tokens(text, ids[:, :length])
        return text

    def generate(self, client: "Client", prompt: Feed) -> tuple[Feed, Array]:
        """Return the text that the decoder has read when it stops, and all its new tokens."""
        decoding, text, length = self.decoding, prompt, prompt[self.ids].shape[1]
        steps, ended = _Steps(self, client, prompt), np.zeros(len(prompt[self.ids]), bool)
        last = min(length + decoding.most_new_tokens, decoding.context or 2**31) - 1
        for position in range(length, max(length, last) + 1):
            tokens = decoding.choose(steps.advance(text, position)[:, -1], position, length)
            ids = np.column_stack([text[self.ids], tokens])
            ended |= np.isin(tokens, decoding.stops) & (position not in decoding.allowed)
            if ended.all() or position >= last:
                break
            text = self._with_tokens(text, ids)
        return text, ids[:, length:]

    def follow(self, client: "Client", text: Feed, prompt: int) -> Array:
        """Return the logits along a text, of which the first tokens are the prompt."""
        steps, length = _Steps(self, client, text), text[self.ids].shape[1]
        return np.concatenate([steps.advance(text, n) for n in range(prompt, length + 1)], axis=1)

    def beginning_of(self, text: Feed, length: int) -> Feed:
        """Return the text's first tokens, with all that goes with them."""
        dropped, first = text[self.ids].shape[1] - length, self.first
        per_token = (
            x for x in first.inputs if first.role(x) not in (InputRole.CACHE, InputRole.FLAG)
        )
        names = {self.prefix + name for name in per_token if not first.is_of_encoder(name)}
        return {n: x[..., : x.shape[-1] - dropped] if n in names else x for n, x in text.items()}

    def _with_tokens(self, text: Feed, ids: Array) -> Feed:
        """Return the text with these ids, which begin with those that it has."""
        first, longer = self.first, dict(text)
        for name in (name for name in first.inputs if not first.is_of_encoder(name)):
            given, one = text.get(self.prefix + name), first.signature.inputs[name]
            if one.role is InputRole.IDS:
                array = ids
            elif one.role in (InputRole.CACHE, InputRole.FLAG):
                array = _nothing(first, name, len(ids)) if given is None else given
            else:
                shape = (len(ids), 1)[-len(one.sizes) :]
                new = np.zeros(shape)
                if one.role is InputRole.MASK:
                    new = (one.sense or Sense.ONE_KEEPS).mask_for(np.ones(shape, bool))
                elif given is not None:
                    new = given[..., -1:] + (one.role is InputRole.POSITIONS)
                array = new if given is None else np.concatenate([given, new], axis=-1)
            longer[self.prefix + name] = first.typed(name, array)
        return longer


@dataclass(frozen=True)
class Client:
    """The loaded graphs of one version of the model."""

    encoder: Run | None
    first: Run
    later: Run


class _Steps:
    """One text on its way through the decoder."""

    def __init__(self, generation: Generation, client: Client, text: Feed) -> None:
        self._generation, self._client, self._done = generation, client, 0
        self._cache: dict[str, Array] = {}
        if (encoder := generation.encoder) is not None and client.encoder is not None:
            self._states = client.encoder({x: text[x] for x in encoder.inputs})[
                next(iter(encoder.outputs))
            ]
            masks = (text[name] for name in encoder.inputs_in(InputRole.MASK))
            self._mask = next(masks, np.ones(self._states.shape[:2]))

    def advance(self, text: Feed, stop: int) -> Array:
        """Return the logits of the tokens from the last call's `stop` to this one."""
        generation, count = self._generation, stop - self._done
        has_cache = bool(self._cache)
        graph = generation.later if has_cache else generation.first
        run = self._client.later if has_cache else self._client.first
        start = self._done if has_cache else 0
        outputs = run(dict(self._feed(graph, text, start, stop)))
        presents = [name for name in outputs if name != graph.logits]
        # Cross-attention's keys never change, and a merged decoder gives dummies for them later.
        wanted = [x for x in generation.later.cache if not (has_cache and "encoder" in x)]
        self._cache |= {past: outputs[name] for past, name in cache_pairs(wanted, presents).items()}
        self._done = stop
        return np.asarray(outputs[graph.logits][:, -count:])

    def _feed(
        self, graph: Interface, text: Feed, start: int, stop: int
    ) -> Iterator[tuple[str, Array]]:
        ids = text[self._generation.ids]
        for name in graph.inputs:
            role, given = graph.role(name), text.get(self._generation.prefix + name)
            if graph.is_of_encoder(name):
                array = self._mask if role is InputRole.MASK else self._states
            elif role is InputRole.CACHE:
                array = self._cache.get(name, given)
                array = _nothing(graph, name, len(ids)) if array is None else array
            elif role is InputRole.FLAG:
                array = _nothing(graph, name, len(ids)) + (start > 0 and "cache" in name)
            elif given is None:  # which only the graph for later tokens takes
                is_mask = role is InputRole.MASK
                array = np.ones(stop) if is_mask else np.arange(start, stop)
                array = np.tile(array, (len(ids), 1)[-len(graph.signature.inputs[name].sizes) :])
            elif role is InputRole.MASK:  # it also covers any cache that the text came with
                array = given[..., : given.shape[-1] - ids.shape[1] + stop]
            else:
                array = given[..., start:stop]
            yield name, graph.typed(name, array)


def can_generate(first: Interface, *, has_encoder: bool) -> bool:
    """Return whether a graph takes a prompt of any length, in the form that `Generation` gives."""
    reads_encoder = bool(first.signature.inputs_in(InputRole.ENCODER_STATE))
    is_open = first.signature.inputs[first.ids].sizes[1] is None
    has_flat_masks = all(len(first.signature.inputs[x].sizes) == 2 for x in first.signature.masks)
    return reads_encoder == has_encoder and is_open and has_flat_masks


def _nothing(graph: Interface, name: str, batch: int) -> Array:
    """Return an empty cache, or a flag that is off."""
    if graph.role(name) is InputRole.CACHE:
        return empty_cache(graph.inputs[name], batch)
    return np.zeros([size or 1 for size in graph.signature.inputs[name].sizes], int)
