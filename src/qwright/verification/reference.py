"""What the original model gives on the samples, kept so that one model is in memory at a time."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qwright.graph.randomness import random_values
from qwright.graph.walk import label
from qwright.report import InputError, Status, Verification, progress
from qwright.runtime.data import Data
from qwright.runtime.generate import Generator
from qwright.runtime.session import Feed, RunError, Session
from qwright.verification.measures import Meter


class Reference:
    def __init__(
        self, file: Path, model: ir.Model, data: Data | None, scratch: Path, *, optimized: bool
    ) -> None:
        """Run the model in `file`. Data that it cannot run is the user's to mend, and raises."""
        self.file = file
        self.optimized = optimized
        self.on_data = data is not None
        self.feeds: Sequence[Feed] = () if data is None else data.feeds
        self.loads = False
        self.unchecked: list[str] = []
        self._spool = scratch / f"reference-{optimized}"
        drawn_by = random_values(model)
        self.names = [str(value.name) for value in model.graph.outputs if value not in drawn_by]
        for value in model.graph.outputs:
            if (node := drawn_by.get(value)) is not None:
                self.unchecked.append(
                    f"'{value.name}' is random: it depends on {node.op_type} node '{label(node)}'."
                )
        if data is None:
            self._record(Generator(model).samples(stress=not optimized))
        else:
            self._record([feed] for feed in data.feeds)

    def _record(self, samples: Iterable[Iterable[Feed]]) -> None:
        progress("Running the original")
        try:
            session = Session(self.file, optimized=self.optimized)
        except RunError as error:
            self.unchecked = [f"ONNX Runtime cannot load the original here: {error}."]
            self.feeds = ()
            return
        self.loads = True
        errors, generated = [], []
        with self._spool.open("wb") as spool:
            for index, candidates in enumerate(samples):
                for feed in candidates:
                    try:
                        outputs = session.run(feed)
                    except RunError as error:
                        if self.on_data:
                            raise InputError(
                                f"The original model fails on sample {index} of the data: {error}."
                                " Check that the data is what the model expects."
                            ) from error
                        errors.append(error)
                    else:
                        generated += [] if self.on_data else [feed]
                        pickle.dump(outputs, spool)
                        break
        self.feeds = self.feeds or generated
        if not self.feeds:
            cause = f": {errors[0]}" if errors else ""
            self.unchecked = [f"The original fails on generated inputs{cause}. Give --data."]

    def outputs(self) -> Iterator[dict[str, Any]]:
        with self._spool.open("rb") as spool:
            for _ in self.feeds:
                yield pickle.load(spool)

    def measure(self, run: Callable[[Feed], dict[str, Any]]) -> list[Meter]:
        """The error of each output that `run` shares with the original and that is not random."""
        meters: dict[str, Meter] = {}
        for feed, expected in zip(self.feeds, self.outputs(), strict=False):
            found = run(feed)
            for name in dict.fromkeys(self.names):
                if name in found:
                    meters.setdefault(name, Meter(name)).add(expected[name], found[name])
        return list(meters.values())

    def record_of(self, meters: list[Meter], complete: Status) -> Verification:
        """Only a result of which every output was judged gets the status `complete`."""
        blind = [m for m in meters if m.size and not m.finite and m.error().identical]
        judged = [meter.error() for meter in meters if meter not in blind]
        unchecked = self.unchecked + [
            f"The original's '{meter.name}' holds only NaN or infinity on these inputs."
            for meter in blind
        ]
        status = Status.UNCHECKED if not judged else Status.PARTIAL if unchecked else complete
        inputs = "data" if self.on_data else "generated"
        return Verification(status, None, inputs, len(self.feeds), judged, unchecked)
