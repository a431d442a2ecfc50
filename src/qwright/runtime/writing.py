"""Let a language model write texts of its own, by seeded sampling."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from qwright.kernels.formats import Array
from qwright.runtime.decoding import Decoding
from qwright.runtime.generation import Client, Generation
from qwright.runtime.session import RunError

LENGTH = 64  # tokens of a text
# Without a cache each token costs a run on all before it, so a text is joined from short pieces.
_PIECE = 16
_MOST_ROWS = 64


@dataclass(frozen=True)
class _Sampling(Decoding):
    rng: np.random.Generator = field(default_factory=np.random.default_rng)

    def choose(self, logits: Array, position: int, prompt: int) -> Array:
        """Draw each row's token from the model's own distribution."""
        scores = logits.astype(np.float32)
        if not np.isfinite(top := scores.max(axis=1, keepdims=True)).all():
            raise RunError("its logits hold NaN or infinity")
        sums = np.exp(scores - top).cumsum(axis=1)
        drawn = self.rng.random((len(sums), 1), np.float32) * sums[:, -1:]
        return np.asarray((sums < drawn).sum(axis=1))


@dataclass(frozen=True)
class Writer:
    """A step of decoding may give about `room` bytes, which sets how many rows it takes."""

    generation: Generation
    client: Client
    room: int
    first_token: int | None = None  # with which the tokenizer may begin every text

    @property
    def length(self) -> int:
        """Of a text."""
        limits = self.generation.first.signature.max_tokens, self.generation.decoding.context
        return min(filter(None, (LENGTH, *limits)))

    def texts(self, count: int, seed: int) -> Iterator[Array]:
        """Yield the tokens of each text."""
        rng, length = np.random.default_rng(seed), self.length
        piece = length if self.generation.later.cache else min(_PIECE, length)
        sampling = _Sampling(None, (), piece - 1, None, rng=rng)
        generation, pieces = replace(self.generation, decoding=sampling), -(-length // piece)
        rows, waiting = self._rows(piece), list[Array]()
        for left in range(count, 0, -1):
            while len(waiting) < pieces:
                wanted = self.fixed_rows or min(rows, left * pieces - len(waiting))
                starts = self._starts(wanted, rng, is_whole=pieces == 1)
                _, tokens = generation.generate(self.client, generation.text_of(starts))
                waiting += list(np.hstack([starts, tokens]))
            yield np.concatenate([waiting.pop() for _ in range(pieces)])[:length]

    @property
    def fixed_rows(self) -> int | None:
        first = self.generation.first
        return first.signature.inputs[first.ids].sizes[0]

    def _rows(self, tokens: int) -> int:
        """Each token adds to the cache or, where there is none, to the logits."""
        generation, rows = self.generation, self.fixed_rows or 1
        outputs = self.client.first(generation.text_of(np.zeros((rows, 1), int)))
        if generation.later.cache:
            del outputs[generation.first.logits]
        each = tokens * sum(getattr(value, "nbytes", 0) for value in outputs.values()) // rows
        return min(max(self.room // max(each, 1), 1), _MOST_ROWS)

    def _starts(self, rows: int, rng: np.random.Generator, *, is_whole: bool) -> Array:
        """Return a first token for each row. Tokenizers number the frequent ones first."""
        first = self.generation.first
        vocabulary = first.signature.inputs[first.ids].table_rows or 1
        starts = (vocabulary * rng.random((rows, 1)) ** 3).astype(int)
        if is_whole and self.first_token is not None and self.first_token < vocabulary:
            starts[::2] = self.first_token
        return starts
