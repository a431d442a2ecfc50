"""What the original model gives on the samples, kept so that one model is in memory at a time."""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

from qwright.graph.randomness import random_values
from qwright.graph.walk import label
from qwright.report import InputError, PredictionError, Status, Verification, progress
from qwright.runtime.data import Data
from qwright.runtime.decoder import Decoder
from qwright.runtime.generate import Generator, with_special_tokens
from qwright.runtime.session import Feed, RunError, Session
from qwright.verification.language import PredictionMeter, is_causal
from qwright.verification.measures import Meter, has_non_finite
from qwright.verification.room import extrapolated_bytes, require_room


@dataclass(frozen=True)
class Measurement:
    meters: list[Meter] = field(default_factory=list)
    language: PredictionError | None = None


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
        self.decoder = Decoder.of(model)
        self.causal: bool | None = None
        self._spool = scratch / f"reference-{optimized}"
        drawn_by = random_values(model)
        self.names = [str(value.name) for value in model.graph.outputs if value not in drawn_by]
        self._random = [str(value.name) for value in model.graph.outputs if value in drawn_by]
        self.special: Feed | None = None  # a generated sample that is run only to look for NaN
        for value in model.graph.outputs:
            if (node := drawn_by.get(value)) is not None:
                self.unchecked.append(
                    f"'{value.name}' is random: it depends on {node.op_type} node '{label(node)}'."
                )
        if data is None:
            # A cache of random numbers magnifies a lossy change's error beyond any on real text.
            generator = Generator(model, empty_cache=optimized and self.decoder is not None)
            self._record(generator.samples(stress=not optimized))
            self.special = with_special_tokens(model, self.feeds[0]) if self.feeds else None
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
        # As text: an exception's traceback would keep the session in memory.
        errors: list[str] = []
        generated = []
        with self._spool.open("wb") as spool:
            for index, candidates in enumerate(samples):
                for feed in candidates:
                    try:
                        self._keep(session, feed, spool)
                    except RunError as error:
                        if self.on_data:
                            raise InputError(
                                f"The original model fails on sample {index} of the data: {error}."
                                " Check that the data is what the model expects."
                            ) from error
                        errors.append(str(error))
                    else:
                        generated += [] if self.on_data else [feed]
                        break
        self.feeds = self.feeds or generated
        if not self.feeds:
            cause = f": {errors[0]}" if errors else ""
            self.unchecked = [f"The original fails on generated inputs{cause}. Give --data."]

    def _keep(self, session: Session, feed: Feed, spool: BinaryIO) -> None:
        outputs, is_first = session.run(feed), spool.tell() == 0
        if self.decoder is not None and self.causal is None:
            self.causal = is_causal(self.decoder, session.run, feed, outputs[self.decoder.logits])
        pickle.dump(outputs, spool, protocol=5)  # which writes arrays without a copy
        if is_first and self.on_data:
            spent = spool.tell()
            whole = extrapolated_bytes(spent, self.feeds, self._ids_if_all_scored(feed, outputs))
            require_room(self._spool.parent, outputs=whole, spent=spent)

    def _ids_if_all_scored(self, feed: Feed, outputs: dict[str, Any]) -> str | None:
        if (decoder := self.decoder) is None:
            return None
        return decoder.ids if outputs[decoder.logits].shape[:2] == feed[decoder.ids].shape else None

    def first(self, count: int | None) -> "Reference":
        """The same on fewer samples."""
        if count is None:
            return self
        fewer = copy.copy(self)
        fewer.feeds = list(itertools.islice(self.feeds, count))
        return fewer

    def outputs(self) -> Iterator[dict[str, Any]]:
        with self._spool.open("rb") as spool:
            for _ in self.feeds:
                yield pickle.load(spool)

    def measure(self, run: Callable[[Feed], dict[str, Any]]) -> Measurement:
        """The error of each output that `run` shares with the original and that is not random.

        After a lossy change, a random one gets a meter too if it is no longer finite.
        """
        meters: dict[str, Meter] = {}
        broken: dict[str, Meter] = {}
        decoder, outputs = self.decoder, self.outputs()
        predictions = decoder and PredictionMeter(
            decoder, with_perplexity=self.on_data and bool(self.causal)
        )

        def add(feed: Feed, found: dict[str, Any], expected: dict[str, Any]) -> None:
            for name in dict.fromkeys(self.names):
                if name in found:
                    meters.setdefault(name, Meter(name)).add(expected[name], found[name])
                    if decoder and predictions and name == decoder.logits:
                        predictions.add(feed, expected[name], found[name])
            for name in self._random * self.optimized:
                if has_non_finite(found.get(name)) and not has_non_finite(expected[name]):
                    finite = np.nan_to_num(found[name], posinf=0, neginf=0)
                    broken.setdefault(name, Meter(name)).add(finite, found[name])

        for feed in self.feeds:  # a sample's logits are big, and none outlives its turn
            add(feed, run(feed), next(outputs))
        language = predictions.error() if predictions else None
        return Measurement([*meters.values(), *broken.values()], language)

    def record_of(self, measured: Measurement, complete: Status) -> Verification:
        """Only a result of which every output was judged gets the status `complete`."""
        meters = measured.meters
        blind = [m for m in meters if m.size and not m.finite and m.error().identical]
        judged = [meter.error() for meter in meters if meter not in blind]
        unchecked = self.unchecked + [
            f"The original's '{meter.name}' holds only NaN or infinity on these inputs."
            for meter in blind
        ]
        status = Status.UNCHECKED if not judged else Status.PARTIAL if unchecked else complete
        inputs = "data" if self.on_data else "generated"
        return Verification(
            status, None, inputs, len(self.feeds), judged, unchecked, language=measured.language
        )
