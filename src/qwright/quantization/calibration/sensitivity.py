"""Sensitivity: the task's loss when one tensor or one weight alone gets its rounding error."""

import functools
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from qwright.graph import cutting
from qwright.graph.digests import digest_of_bytes
from qwright.graph.names import Names
from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.calibration.observers import Calibration
from qwright.quantization.rows import Rows
from qwright.quantization.settings import PROBING
from qwright.quantization.workers import on_this_machine, parallel_map
from qwright.report import Progress
from qwright.runtime.holding_back import spread
from qwright.runtime.parts import Nudge, Part, Taken, cut_into_parts, needed_after
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed
from qwright.verification.judge import Comparison, Judge

Key = TypeVar("Key", bound=Hashable)

_PARTS = 8  # at the least, so that a probe runs little more than what comes after it
_NODE_WORK, _OUTPUT_WORK = 2e5, 1e7  # to call a node and to compare an output, in multiply-adds
_FEWEST_PROBES = 16
_ERRORS_AT_ONCE = 4


@dataclass(frozen=True, eq=False)
class Probe:
    name: str  # of all that decides its result
    nudges: Sequence[Nudge]  # where the error is added
    error: Callable[[Array], Array]  # of the source's value
    source: str | None = None
    rows: Rows = field(default_factory=Rows)  # of the error

    def error_in(self, taken: Taken) -> Array | None:
        """Return None if the sample does not reach the source."""
        if not (found := taken[self.source] if self.source else [np.zeros(())]):
            return None
        with np.errstate(all="ignore"):
            error = np.nan_to_num(
                self.error(found[0].astype(FLOAT32, copy=False)), posinf=0, neginf=0
            )
        if len(found) == 1:
            return error
        # In a Loop one array is added at every step, so it must suit any number of positions.
        moved = self.rows.channels_last(error)
        rows = moved.reshape(-1, moved.shape[-1])
        return self.rows.along_channels(rows[len(rows) // 2], error.shape)


def measure_sensitivity(
    calibration: Calibration,
    probes: Mapping[Key, Probe],
    effort: str,
    multiply_adds: float,
    feeds: Sequence[Feed] = (),
) -> dict[Key, float]:
    """Return the loss under as many probes as the effort allows. Empty if no output shows any.

    `multiply_adds` is the work of running one sample. It limits their number, unless the `feeds`
    are given.
    """
    model, judge = calibration.model, calibration.samples.judge
    if effort == "low" or not (probes and judge.loss_outputs and calibration.samples.feeds):
        return {}
    overhead = _NODE_WORK * model.graph.num_nodes() + _OUTPUT_WORK * len(judge.loss_outputs)
    count = max(_FEWEST_PROBES, int(PROBING[effort].multiply_adds / overhead))
    keys = list(probes)
    chosen = {keys[index]: probes[keys[index]] for index in spread(len(keys), count)}
    work = len(chosen) * (overhead + multiply_adds)
    feeds = feeds or calibration.samples.for_probing(model, effort, work)
    task = digest_of_bytes(pickle.dumps((judge.task, judge.parts)))
    key = "losses", [probe.name for probe in chosen.values()], effort, len(feeds), task
    (losses,) = calibration.cache.tensors(
        key, lambda: [("", _losses(calibration, list(chosen.values()), feeds))]
    )[""]
    found = {k: float(x) for k, x in zip(chosen, losses.numpy(), strict=True) if not np.isnan(x)}
    return found if any(found.values()) else {}


def _losses(calibration: Calibration, probes: Sequence[Probe], feeds: Sequence[Feed]) -> Array:
    """Return NaN for a probe that no sample reaches. Each part is loaded once for them all."""
    model, judge = calibration.model, calibration.samples.judge
    parts = _parts(model, judge, probes, calibration)
    home = {nudge: part for part in parts for nudge in part.nudges}
    starting: dict[Part, dict[Probe, None]] = {part: {} for part in parts}
    for probe in probes:
        for nudge in filter(home.__contains__, probe.nudges):
            starting[home[nudge]][probe] = None
    taps = {part: [probe.source for probe in starting[part] if probe.source] for part in parts}
    needed = needed_after(parts, {**taps, parts[-1]: [*taps[parts[-1]], *judge.loss_outputs]})
    comparisons: dict[Probe, list[Comparison]] = defaultdict(list)
    runs = [_Run(judge, feed, feed, comparisons) for feed in feeds]
    running = itertools.accumulate(len(starting[part]) for part in parts)
    work = {part: count * part.nbytes for part, count in zip(parts, running, strict=True)}
    step = Progress("Measuring sensitivities", len(runs) * sum(work.values()))
    for part in parts:
        for run in runs:
            run.advance(part, needed[part] | {*judge.loss_outputs}, taps[part], [*starting[part]])
            step.advance(work[part])
        part.release()
    losses = {probe: judge.measurement(own).loss() for probe, own in comparisons.items()}
    return np.array([losses.get(probe, np.nan) for probe in probes])


def _parts(
    model: ir.Model, judge: Judge, probes: Sequence[Probe], calibration: Calibration
) -> list[Part]:
    Names(model)
    share = cutting.PIECE_BYTES * _PARTS // max(len(probes), _PARTS**2)
    extra_bytes = {nudge.node: share for probe in probes for nudge in probe.nudges[:1]}
    sources = [probe.source for probe in probes if probe.source]
    nudges = [nudge for probe in probes for nudge in probe.nudges]
    skeleton = judge.runnable(Skeleton.of(model))
    return cut_into_parts(model, calibration.cache.scratch, sources, extra_bytes, nudges, skeleton)


@dataclass
class _Run:
    """One sample on its way through the parts: as it is, and once for each probe it has passed."""

    judge: Judge
    feed: Feed
    plain: Feed | None  # None once it is compared
    comparisons: dict[Probe, list[Comparison]]
    started: dict[Probe, int] = field(default_factory=dict)  # each one's place in `changed`
    changed: Sequence[Feed] = ()  # what differs from `plain`

    def advance(
        self, part: Part, later: set[str], taps: Sequence[str], starting: Sequence[Probe]
    ) -> None:
        if (before := self.plain) is None or not part.runs_on(before):
            return
        self.plain, taken = part.run(before, later, taps)
        order: list[Probe] = []

        def jobs() -> Iterator[tuple[Feed, dict[Nudge, Array]]]:
            nudged = set(starting)
            unchanged = ((probe, None) for probe in self.started if probe not in nudged)
            for probe, error in itertools.chain(unchanged, _errors(starting, taken)):
                if probe in self.started or error is not None:
                    order.append(probe)
                    own = self.changed[self.started[probe]] if probe in self.started else {}
                    yield own, {} if error is None else dict.fromkeys(probe.nudges, error)

        step = _Step(self.judge, self.feed, before, self.plain, later)
        if self.plain.keys() >= set(self.judge.loss_outputs):  # logits are big, and are not kept
            for index, found in enumerate(parallel_map(_compared, jobs(), part, step)):
                self.comparisons[order[index]].append(found)
            self.plain, self.changed = None, ()
        else:
            self.changed = Spool(parallel_map(_changed, jobs(), part, step))
            self.started = {probe: index for index, probe in enumerate(order)}


def _errors(probes: Sequence[Probe], taken: Taken) -> Iterator[tuple[Probe, Array | None]]:
    for start in range(0, len(probes), _ERRORS_AT_ONCE):
        some = probes[start : start + _ERRORS_AT_ONCE]
        errors = on_this_machine(functools.partial(Probe.error_in, taken=taken), some)
        yield from zip(some, errors, strict=True)


@dataclass(frozen=True)
class _Step:
    judge: Judge
    feed: Feed
    before: Feed  # the plain state, before and after the part
    after: Feed
    later: set[str]


def _changed(part: Part, step: _Step, job: tuple[Feed, dict[Nudge, Array]]) -> Feed:
    state, _ = part.run({**step.before, **job[0]}, step.later, (), job[1])
    return {
        name: value
        for name, value in state.items()
        if not (isinstance(value, np.ndarray) and np.array_equal(value, step.after[name]))
    }


def _compared(part: Part, step: _Step, job: tuple[Feed, dict[Nudge, Array]]) -> Comparison:
    state, _ = part.run({**step.before, **job[0]}, step.later, (), job[1])
    return step.judge.compare_for_loss(step.feed, step.after, state)
