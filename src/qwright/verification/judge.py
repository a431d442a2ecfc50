"""`Judge`: how far a model's outputs are from the original's. Every lossy decision asks it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qwright.graph.randomness import random_values, without_noise
from qwright.graph.skeleton import Skeleton
from qwright.report import OutputError
from qwright.runtime.session import Feed
from qwright.runtime.signature import Output, OutputRole, Signature
from qwright.runtime.streaming import Stream
from qwright.runtime.unrolling import unrolled
from qwright.verification.comparison import LABELS, Compared, compare_outputs, find_parts
from qwright.verification.estimates import Estimate, Share, decibels
from qwright.verification.measures import Meter
from qwright.verification.output_parts import OutputParts
from qwright.verification.tasks import Evidence, Score, Task

_RUINED = 10.0  # as a loss


class Comparison(NamedTuple):
    """Of one feed."""

    outputs: dict[str, Compared]
    scores: list[Score]


@dataclass(frozen=True)
class MeasuredOutput:
    """One output over all samples."""

    whole: Meter
    worst: Meter  # of the part with the most noise
    noise: Estimate  # over signal, in that part
    compared: str | None
    disagreement: Share | None  # of labels, or of rows or frames that may come and go

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def is_labels(self) -> bool:
        return self.compared == LABELS

    def error(self) -> OutputError:
        error, worst = self.whole.error(), self.worst.error()
        if error.mismatch:
            return error
        low, high = self.noise.interval()
        high = min(high, max(1, 4 * self.noise.value))  # under 0 dB, nothing is left to lose
        is_same = self.disagreement is None or not self.disagreement.value
        return replace(
            error,
            identical=error.identical and is_same,
            sqnr_db=worst.sqnr_db,
            cosine=worst.cosine,
            sqnr_interval_db=[decibels(high), decibels(low)]
            if math.isfinite(worst.sqnr_db)
            else None,
            agreement=1 - self.disagreement.value if self.disagreement else None,
            compared=self.compared,
        )


@dataclass(frozen=True)
class Measurement:
    outputs: list[MeasuredOutput] = field(default_factory=list)
    task: Task = field(default_factory=Task)
    scores: list[Score] = field(default_factory=list)

    @property
    def meters(self) -> list[Meter]:
        return [output.whole for output in self.outputs]

    @property
    def amounts(self) -> list[MeasuredOutput]:
        """The outputs that an SQNR is asked of. Labels are among them only if they are all."""
        return [output for output in self.outputs if not output.is_labels] or self.outputs

    @property
    def is_broken(self) -> bool:
        """Whether an output has another shape, or new NaN or infinity."""
        return any(meter.energies()[1] == math.inf for meter in self.meters)

    @property
    def disagreement(self) -> Estimate | None:
        """The task's, unless the samples held nothing to agree on."""
        found = self.task.disagreement(self.scores) if self.scores else None
        return found if found is not None and found.weights.sum() else None

    def loss(self) -> float:
        """Return what a plan should lower, on the scale of noise over signal.

        A few samples of a confident classifier have next to no KL divergence, so the noise of
        each output with a floor on its SQNR is added to the task's own loss.
        """
        task = self.task
        own = task.loss(self.scores).value * task.loss_as_noise if self.scores else 0
        counted = [output for output in self.outputs if task.holds_to_sqnr(output.name)]
        is_lost = bool(task.outputs) and self.is_broken
        smooth = [output for output in counted if not output.is_labels] or counted
        noise = sum(min(output.noise.value, 1) for output in smooth)
        return noise + (own if own < _RUINED and not is_lost else _RUINED)


@dataclass(frozen=True)
class Judge:
    """Plain data, so it can go to a worker. Without a signature, it compares values as they lie."""

    names: Sequence[str] = ()  # of the outputs that it compares
    signature: Signature = field(default_factory=Signature)
    task: Task = field(default_factory=Task)
    parts: Mapping[str, OutputParts] = field(default_factory=dict)
    silences_noise: bool = False  # in every model that it compares: see `runnable`
    stream: Stream | None = None  # by which each model runs through whole recordings

    @staticmethod
    def of(evidence: Evidence, task: Task, *, silences_noise: bool = False) -> "Judge":
        signature, samples = evidence.signature, evidence.samples
        parts = {name: find_parts(signature, name, samples) for name in evidence.names}
        return Judge(evidence.names, signature, task, parts, silences_noise)

    @staticmethod
    def without_task(model: ir.Model) -> "Judge":
        chance = random_values(model)
        names = [str(value.name) for value in model.graph.outputs if value not in chance]
        return Judge(names, Signature.of(model))

    @property
    def loss_outputs(self) -> list[str]:
        """The outputs that bear on the loss."""
        roles, task = self.signature.outputs, self.task
        return [
            name
            for name in self.names
            if name in task.outputs
            or (task.holds_to_sqnr(name) and roles.get(name, Output()).role is not OutputRole.CACHE)
        ]

    def runnable(self, model: Skeleton) -> Skeleton:
        """Return a model as it must be run to be compared."""
        model = without_noise(model) if self.silences_noise else model
        return model if self.stream is None else unrolled(model, self.stream)

    @property
    def runs_as_is(self) -> bool:
        return not (self.silences_noise or self.stream)

    def compare(self, feed: Feed, expected: Feed, found: Feed) -> Comparison:
        return self._compare(self.names, feed, expected, found)

    def compare_for_loss(self, feed: Feed, expected: Feed, found: Feed) -> Comparison:
        """Compare no more than `Measurement.loss` reads."""
        names = filter(self.task.holds_to_sqnr, self.loss_outputs)
        return self._compare(names, feed, expected, found)

    def measurement(self, comparisons: Sequence[Comparison]) -> Measurement:
        names = dict.fromkeys(name for each in comparisons for name in each.outputs)
        outputs = [
            self._measured(
                name, [each.outputs[name] for each in comparisons if name in each.outputs]
            )
            for name in names
        ]
        return Measurement(outputs, self.task, [s for each in comparisons for s in each.scores])

    def _compare(self, names: Iterable[str], feed: Feed, expected: Feed, found: Feed) -> Comparison:
        pairs = {name: (expected[name], found[name]) for name in names if name in found}
        unfit = [name for name in self.task.outputs if not self._fits(name, expected, found)]
        pairs |= {name: (expected[name], found[name]) for name in unfit if name in found}
        scores = () if unfit else self.task.scores(self.signature, feed, expected, found)
        return Comparison(compare_outputs(self.signature, self.parts, feed, pairs), list(scores))

    def _fits(self, name: str, expected: Feed, found: Feed) -> bool:
        if not isinstance(found.get(name), np.ndarray):
            return False
        is_resized = self.signature.outputs[name].is_resized
        a, b = expected[name], found[name]
        return bool(a.shape == b.shape or (is_resized and a.ndim == b.ndim))

    def _measured(self, name: str, samples: Sequence[Compared]) -> MeasuredOutput:
        whole, count = Meter(name), max(len(sample.meters) for sample in samples)
        parts, energies = [Meter(name) for _ in range(count)], np.zeros((count, 2, len(samples)))
        for index, sample in enumerate(samples):
            for part, meter in enumerate(sample.meters):
                whole.merge(meter)
                parts[part].merge(meter)
                energies[part, :, index] = meter.energies()
        noises = [Estimate(noise, signal) for signal, noise in energies]
        worst = max(range(count), key=lambda part: noises[part].value)
        own = self.parts.get(name, OutputParts())
        how = next((sample.how for sample in samples if sample.how), None)
        words = ", ".join(filter(None, (how, own.describe(worst) if own.count == count else None)))
        counts = np.array([(sample.differing, sample.count) for sample in samples], float).T
        shares = Share(*counts) if counts[1].any() else None
        return MeasuredOutput(whole, parts[worst], noises[worst], words or None, shares)
