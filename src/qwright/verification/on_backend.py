"""Measure a model on a target's own back end, against the original on the CPU."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

from qwright.report import BackendRun, Status, Verification, counted, listed, progress
from qwright.runtime.backends import Backend
from qwright.runtime.session import Feed
from qwright.verification.judge import Measurement
from qwright.verification.reference import Reference


def measure_on(
    backend: Backend, run: Callable[[Feed], dict[str, Any]], reference: Reference
) -> tuple[Measurement, Verification, list[str]]:
    """Return the figures, their record, and notes on where they come from."""
    used, turns = reference.first(backend.most_samples), itertools.count(1)
    if used.judge.silences_noise:  # and the back end runs the result as it is written
        used = copy.copy(used)
        for name in used.names:
            used.leave_out(name, f"'{name}' depends on noise, which {backend.description} draws.")
    count, available = len(used.feeds), len(reference.feeds)

    def run_aloud(feed: Feed) -> dict[str, Any]:
        progress(f"Running sample {next(turns)} of {count} on {backend.description}")
        return run(feed)

    measured = used.measure(run_aloud, is_timed=False) if count else Measurement()
    notes = [f"The original ran on the CPU, and nothing was timed on {backend.description}."]
    if count < available:
        notes.append(f"The simulator is slow, so it ran {count} of the {available} samples.")
    return measured, used.record_of(measured, Status.MEASURED), notes


def took_nothing(placement: BackendRun) -> str | None:
    """A run that was all on the CPU is no check of the back end."""
    if placement.nodes:
        return None
    if not placement.fallback:
        return f"there is no node for {placement.description} to run"
    return f"every node fell back from {placement.description} to the CPU ({_fallen(placement)})"


def fallback_warnings(placement: BackendRun) -> list[str]:
    if not (count := sum(placement.fallback.values())):
        return []
    return [
        f"{count:,} of {counted(count + placement.nodes, 'node')} fell back to the CPU:"
        f" {_fallen(placement)}. `qwright check --target {placement.name}` says why."
    ]


def _fallen(placement: BackendRun) -> str:
    return listed((f"{count:,} {name}" for name, count in placement.fallback.items()), 5)
