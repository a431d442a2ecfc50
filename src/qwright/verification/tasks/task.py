"""`Task`: which values count, how far two models agree, and which loss a plan should lower."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from qwright.kernels.formats import Array
from qwright.runtime.session import Feed
from qwright.runtime.signature import InputRole, OutputRole, Signature
from qwright.verification.estimates import Estimate, Share

KL_AS_NOISE = 1 / 3  # 0.03 nats do about as much harm as an SQNR of 20 dB


class Score(NamedTuple):
    """What one sample shows. Each row of a batch is a sample."""

    errors: float  # among the `units`: labels, tokens or boxes
    units: float
    loss: float  # summed over `positions`
    positions: float = 1
    detail: Any = None


@dataclass(frozen=True)
class Evidence:
    """What a task is recognized from: the graph, the original's outputs, and a config.json."""

    signature: Signature
    names: Sequence[str]  # of the outputs that can be judged
    samples: Sequence[tuple[Feed, Feed]] = ()  # feeds, and the outputs on them
    config: Mapping[str, Any] = field(default_factory=dict)

    def reads(self, *roles: InputRole) -> bool:
        return any(one.role in roles for one in self.signature.inputs.values())

    def arrays(self, name: str) -> list[Array]:
        return [outputs[name] for _, outputs in self.samples]

    @functools.cached_property
    def tensors(self) -> dict[str, Array]:
        """Of each output that is a tensor and no cache, the value with the most numbers."""
        return {
            name: max(arrays, key=lambda array: np.count_nonzero(array == array))
            for name in self.names
            if self.signature.outputs[name].role is not OutputRole.CACHE
            and (arrays := self.arrays(name))
            and all(isinstance(array, np.ndarray) for array in arrays)
        }

    @property
    def floats(self) -> dict[str, Array]:
        return {name: array for name, array in self.tensors.items() if "float" in array.dtype.name}

    @property
    def labels(self) -> dict[str, Array]:
        roles = self.signature.outputs
        return {n: array for n, array in self.tensors.items() if roles[n].role is OutputRole.LABELS}


@dataclass(frozen=True)
class Task:
    """This class is itself the `tensor` task, which has no agreement: the SQNR stands alone."""

    name: ClassVar[str] = "tensor"
    needs: ClassVar[str] = ""  # the outputs without which it does not apply
    floor: ClassVar[float | None] = None  # of the agreement
    sqnr_floor_db: ClassVar[float | None] = 15  # of its outputs, in case the guess is wrong
    loss_as_noise: ClassVar[float] = 1  # makes its loss comparable with noise over signal
    # The disagreement in dB is this times its logarithm. Flips go with the noise's amplitude.
    decibels_per_decade: ClassVar[float] = 20

    outputs: tuple[str, ...] = ()  # those that it reads
    implied: tuple[str, ...] = ()  # those that follow from them, and need no floor of their own
    found_from: str = "no other is certain"
    noun: str = "sample"

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        """Return this task on the model's outputs, or None if they cannot be read as its."""
        return cls()

    def clue(self, evidence: Evidence) -> str | None:
        """Return what shows that this is the model's task, or None if nothing does."""
        return None

    def holds_to_sqnr(self, name: str) -> bool:
        """Return whether an output's SQNR matters beside this task's own figures."""
        return self.sqnr_floor_db is not None if name in self.outputs else name not in self.implied

    def scores(
        self, signature: Signature, feed: Feed, expected: Feed, found: Feed
    ) -> Iterator[Score]:
        """Compare both models' outputs on one feed."""
        yield from ()

    def disagreement(self, scores: Sequence[Score]) -> Estimate:
        return Share(*np.array([score[:2] for score in scores], float).T)

    def cautious_disagreement(self, scores: Sequence[Score]) -> float:
        """Return a disagreement that new samples will seldom pass."""
        found = self.disagreement(scores)
        return found.value + found.standard_error

    def loss(self, scores: Sequence[Score]) -> Estimate:
        return Estimate(*np.array([score[2:4] for score in scores], float).T)

    def summary(self, scores: Sequence[Score]) -> str:
        """Say how far the models agree, in the user's terms."""
        raise NotImplementedError

    def interval_text(self, low: float, high: float) -> str:
        return percent_range(low, high)


def percent_range(low: float, high: float) -> str:
    digits = int(high - low < 0.05)
    return f"{100 * low:.{digits}f} to {100 * high:.{digits}f}%"


def kept_places(signature: Signature, name: str, feed: Feed, array: Array) -> Array:
    """Return True for each element of an output that no mask hides."""
    kept = signature.kept(name, array.shape, feed)
    return np.broadcast_to(True if kept is None else kept, array.shape)


def as_logits(array: Array, is_probability: bool) -> Array:
    array = array.astype(np.float32, copy=False)
    return np.log(np.maximum(array, 1e-9)) if is_probability else array


def are_probabilities(arrays: Sequence[Array], axis: int = -1) -> bool:
    """Return whether the values along an axis are a distribution, in every sample."""
    wide = [x.astype(np.float32) for x in arrays if x.size and not np.isnan(x).any()]
    return bool(wide) and all(
        array.min() >= 0 and np.allclose(array.sum(axis=axis), 1, atol=0.02) for array in wide
    )
