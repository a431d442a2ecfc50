"""Carry samples through a model one part at a time, and show its tensors to observers."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
import onnx_ir as ir

from qwright.graph.names import Names
from qwright.graph.operators import operator
from qwright.graph.walk import subgraphs
from qwright.kernels.formats import Array
from qwright.quantization.samples import Samples
from qwright.quantization.workers import parallel_map
from qwright.report import Progress
from qwright.runtime.parts import Part, cut_into_parts, needed_after
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed
from qwright.runtime.signature import Signature
from qwright.runtime.taps import TAPPED_BODIES

# Fixed, so that sums are taken in one order however many workers there are.
_SAMPLES_PER_JOB = 4


class Mergeable(Protocol):
    def merge(self, other: Self) -> None: ...


Statistics = TypeVar("Statistics", bound=Mergeable)


@dataclass(frozen=True)
class Sample:
    """What an observer may know of the sample that it sees."""

    kept: Callable[[tuple[int, ...]], Array | None]  # as `Signature.kept_inside`
    rng: np.random.Generator


@dataclass(frozen=True)
class Observer(Generic[Statistics]):
    """Gathers statistics of one tensor. It is plain data, so it can go to a worker."""

    tensor: str
    at: str  # it watches while the part that computes this tensor runs

    @property
    def nbytes(self) -> int:
        """Of its statistics, if they are large enough to bear on the size of a part."""
        return 0

    def start(self) -> Statistics:
        raise NotImplementedError

    def add(self, statistics: Statistics, tensor: Array, sample: Sample) -> None:
        raise NotImplementedError

    def finish(self, statistics: Statistics) -> None:
        """Called before the statistics are merged with those of other samples."""


def observable_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes whose tensors can be observed: none in a function or in a Scan."""
    for node in graph:
        yield node
        for body in subgraphs(node) if operator(node) in TAPPED_BODIES else ():
            yield from observable_nodes(body)


def run_sequentially(
    model: ir.Model,
    observers: Sequence[Observer[Any]],
    samples: Samples,
    scratch: Path,
    tapped: Collection[str] = (),
) -> Iterator[tuple[Observer[Any], Any]]:
    """Yield each observer's statistics over all samples, as soon as its part is done.

    One part is in memory at a time. Between two, the samples wait on disk. Like an observed
    tensor, one that is `tapped` keeps the runtime from fusing the nodes around it.
    """
    if not observers:
        return
    Names(model)
    extra_bytes = Counter[str]()
    for observer in observers:
        extra_bytes[observer.at] += observer.nbytes
    parts = cut_into_parts(
        model, scratch, sorted({*tapped, *(each.tensor for each in observers)}), extra_bytes
    )
    home = {name: part for part in reversed(parts) for name in part.defines}
    watching: dict[Part, list[Observer[Any]]] = {part: [] for part in parts}
    for observer in dict.fromkeys(observers):
        watching[home.get(observer.at, parts[0])].append(observer)
    needed = needed_after(parts, {p: [each.tensor for each in watching[p]] for p in parts})
    states, signature = samples.feeds, samples.judge.signature
    step = Progress("Observing the layers", len(states) * sum(part.nbytes for part in parts))
    for part in parts:
        watch = _Watch(watching[part], signature, {*needed[part], *signature.masks})
        found: dict[Observer[Any], Any] = {}
        states = Spool(step.counting(_advance(part, watch, states, found), part.nbytes))
        part.release()
        while found:
            yield found.popitem()


@dataclass(frozen=True)
class _Watch:
    observers: Sequence[Observer[Any]]
    signature: Signature
    later: set[str]  # what the next state must hold


def _advance(
    part: Part, watch: _Watch, states: Sequence[Feed], found: dict[Observer[Any], Any]
) -> Iterator[Feed]:
    """Yield each sample's next state, and merge what the observers see into `found`."""
    firsts = range(0, len(states), _SAMPLES_PER_JOB)
    jobs = ((first, states[first : first + _SAMPLES_PER_JOB]) for first in firsts)
    for following, seen in parallel_map(_observe, jobs, part, watch, nbytes=part.nbytes):
        for observer in watch.observers:
            if observer in found:
                found[observer].merge(seen.pop(0))
            else:
                found[observer] = seen.pop(0)
        yield from following


def _observe(
    part: Part, watch: _Watch, job: tuple[int, Sequence[Feed]]
) -> tuple[list[Feed], list[Any]]:
    (first, states), following = job, []
    rng, taps = np.random.default_rng(first), [observer.tensor for observer in watch.observers]
    seen = [observer.start() for observer in watch.observers]
    for state in states:
        state, tensors = part.run(state, watch.later, taps)
        following.append(state)
        kept = functools.cache(functools.partial(watch.signature.kept_inside, feed=state))
        for observer, statistics in zip(watch.observers, seen, strict=True):
            for tensor in tensors[observer.tensor]:
                observer.add(statistics, tensor, Sample(kept, rng))
    for observer, statistics in zip(watch.observers, seen, strict=True):
        observer.finish(statistics)
    return following, seen
