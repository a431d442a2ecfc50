"""What the original model gives on the samples, kept so that one model is in memory at a time."""

import copy
import functools
import itertools
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

from qwright.graph.randomness import random_values
from qwright.graph.walk import label
from qwright.report import InputError, Status, TaskResult, Verification, progress
from qwright.runtime.data import Data
from qwright.runtime.decoder import Decoder
from qwright.runtime.generate import Generator, with_special_tokens
from qwright.runtime.in_parts import InParts
from qwright.runtime.interruption import interruptibly
from qwright.runtime.isolation import IsolatedSession, may_trap
from qwright.runtime.session import Feed, LoadError, RunError, Session
from qwright.runtime.signature import InputRole, Signature
from qwright.shapes import Shapes
from qwright.verification.bad_data import (
    blind_data,
    non_finite_inputs,
    require_content,
    shows_anything,
)
from qwright.verification.comparison import Compared
from qwright.verification.judge import Comparison, Judge, Measurement
from qwright.verification.language import is_causal
from qwright.verification.limits import Limits, Run, seconds_for_result
from qwright.verification.measures import Meter, has_non_finite
from qwright.verification.room import extrapolated_bytes, require_room
from qwright.verification.tasks import Evidence, Language, Task

EVIDENCE_SAMPLES = 16  # from which the task and the outputs' parts are found
_EVIDENCE_BYTES = 32 << 20


class Reference:
    """With `choose_task`, it serves lossy changes: it is run optimized, and judged by that task."""

    def __init__(
        self,
        file: Path,
        model: ir.Model,
        signature: Signature,
        data: Data | None,
        scratch: Path,
        choose_task: Callable[[Evidence], Task] | None = None,
        *,
        is_silenced: bool = False,
        in_parts: InParts | None = None,
    ) -> None:
        """Run the model in `file`. Data that it cannot run is the user's to mend, and raises.

        If it `is_silenced`, the file holds the model without its noise. `in_parts` runs it in place
        of the file, unless it needs a process of its own.
        """
        self.file, self.signature = file, signature
        self.optimized = optimized = choose_task is not None
        self.on_data = data is not None
        self.on_own_text = data is not None and data.is_own_text
        self.feeds: Sequence[Feed] = () if data is None else data.feeds
        self.loads = False
        self.unchecked: list[str] = []
        self.decoder = Decoder.of(model, signature)
        self.causal: bool | None = None
        self._spool = Path(tempfile.mkdtemp(dir=scratch), "reference")
        drawn_by = random_values(model, with_noise=not is_silenced)
        names = [str(value.name) for value in model.graph.outputs if value not in drawn_by]
        self.judge = Judge(list(dict.fromkeys(names)))
        self._random = [str(value.name) for value in model.graph.outputs if value in drawn_by]
        self._shows_anything = False
        self.special: Feed | None = None  # a generated sample that is run only to look for NaN
        for value in model.graph.outputs:
            if (node := drawn_by.get(value)) is not None:
                self.unchecked.append(
                    f"'{value.name}' is random: it depends on {node.op_type} node '{label(node)}'."
                )
        self._slowest = 0.0  # seconds
        shapes = functools.cache(lambda: Shapes(model))
        self._is_isolated = may_trap(model, shapes)
        self._in_parts = None if self._is_isolated else in_parts
        if data is None:
            # A cache of random numbers magnifies a lossy change's error beyond any on real text.
            generator = Generator(model, signature, empty_cache=optimized and bool(self.decoder))
            self._record_generated(generator.samples(stress=not optimized), Limits(model, shapes()))
            self.special = with_special_tokens(signature, self.feeds[0]) if self.feeds else None
        else:
            require_content(data, signature)
            self._record_data(data)
        self.is_meaningless = bool(self.feeds and names) and self._find_no_meaning(data)
        if choose_task is not None and self.feeds:
            evidence = Evidence(signature, self.names, list(self._first_samples()))
            self.judge = Judge.of(evidence, choose_task(evidence), silences_noise=is_silenced)
        if data is not None and data.stream is not None:
            task = replace(self.judge.task, noun="recording")
            self.judge = replace(self.judge, task=task, stream=data.stream)

    @property
    def names(self) -> Sequence[str]:
        """Of the outputs that are judged."""
        return self.judge.names

    @property
    def on_users_data(self) -> bool:
        return self.on_data and not self.on_own_text

    @property
    def ran_in_parts(self) -> bool:
        return self._in_parts is not None

    @property
    def sample_bytes(self) -> int:
        """Of one sample's outputs, on average."""
        return self._spool.stat().st_size // len(self.feeds)

    def leave_out(self, name: str, why: str) -> None:
        task = Task() if name in self.judge.task.outputs else self.judge.task
        self.judge = replace(self.judge, names=[n for n in self.names if n != name], task=task)
        self.unchecked = [*self.unchecked, why]

    def _load(self) -> Run | None:
        progress("Running the original")
        kind = IsolatedSession if self._is_isolated else Session
        try:
            session = self._in_parts or kind(self.file, optimized=self.optimized)
        except RunError as error:
            self._note_refusal(error)
            return None
        self.loads = True
        return session.run

    def _note_refusal(self, error: RunError) -> None:
        self.unchecked = [f"ONNX Runtime cannot load the original here: {error}."]
        self.feeds, self.loads = (), False

    def _record_data(self, data: Data) -> None:
        if (run := self._load()) is None:
            return
        found = self._in_parts.run_all(data.feeds) if self._in_parts else map(run, data.feeds)
        with self._spool.open("wb") as spool:
            for number, feed in zip(data.numbers or itertools.count(), data.feeds, strict=False):
                try:
                    self._keep(run, feed, spool, found)
                except LoadError as error:
                    self._note_refusal(error)
                    return
                except RunError as error:
                    sample = "a sample" if self._in_parts else f"sample {number}"
                    raise InputError(
                        f"The original model fails on {sample} of the data: {error}."
                        " Check that the data is what the model expects."
                    ) from error

    def _record_generated(self, samples: Iterable[Iterable[Feed]], limits: Limits) -> None:
        """Of each sample's candidates, keep the first that the model runs within the limits."""
        if (run := self._load()) is None:
            return
        # As text: an exception's traceback would keep the session in memory.
        errors: list[str] = []
        generated = []
        with self._spool.open("wb") as spool:
            try:
                for candidates in samples:
                    for feed in candidates:
                        try:
                            self._keep(functools.partial(limits.run, run), feed, spool)
                        except LoadError as error:
                            self._note_refusal(error)
                            return
                        except RunError as error:
                            errors.append(str(error))
                        else:
                            generated.append(feed)
                            break
            except TimeoutError:  # another try would likely cost as much
                errors.insert(0, f"it did not finish within the limit of {limits.seconds:,.0f} s")
        self.feeds = generated
        if not generated:
            cause = f": {errors[0]}" if errors else ""
            self.unchecked = [f"The original fails on generated inputs{cause}. Give --data."]

    def _keep(
        self, run: Run, feed: Feed, spool: BinaryIO, found: Iterator[dict[str, Any]] | None = None
    ) -> None:
        """Store the outputs on a feed: the next that are `found`, or else those of a run."""
        start = time.perf_counter()
        outputs, is_first = run(feed) if found is None else next(found), spool.tell() == 0
        self._slowest = max(self._slowest, time.perf_counter() - start)
        if self.decoder is not None and self.causal is None:
            self.causal = is_causal(self.decoder, run, feed, outputs[self.decoder.logits])
        if not self._shows_anything:
            self._shows_anything = shows_anything(self.signature, self.names, feed, outputs)
        pickle.dump(outputs, spool, protocol=5)  # which writes arrays without a copy
        if is_first and self.on_data:
            spent = spool.tell()
            whole = extrapolated_bytes(spent, self.feeds, self._ids_if_all_scored(feed, outputs))
            require_room(self._spool.parents[1], outputs=whole, spent=spent)

    def _find_no_meaning(self, data: Data | None) -> bool:
        """Note why these samples can give no figure, if they cannot. The user's data raises."""
        if data is not None:
            spoiled = non_finite_inputs(self.feeds, self.signature).total() >= len(self.feeds) > 1
            # An activation such as Relu may turn NaN into the same numbers for every sample.
            is_flat = spoiled and len({pickle.dumps(found) for found in self.outputs()}) == 1
            if is_flat or not (self._shows_anything or not (self.optimized or spoiled)):
                raise blind_data(data, self.signature)
        elif self.optimized and (states := self.signature.inputs_in(InputRole.ENCODER_STATE)):
            self.unchecked.append(
                f"No figure is given: a random '{states[0]}' is like nothing that an encoder gives."
                " Only NaN, infinity and shapes were checked. Give --data."
            )
            return True
        elif self.optimized and not self._shows_anything:
            self.unchecked.append(
                "On generated inputs, the original's outputs are empty, zero, NaN or infinite."
                " Give --data."
            )
            return True
        return False

    def _ids_if_all_scored(self, feed: Feed, outputs: dict[str, Any]) -> str | None:
        if (decoder := self.decoder) is None:
            return None
        return decoder.ids if outputs[decoder.logits].shape[:2] == feed[decoder.ids].shape else None

    def _first_samples(self) -> Iterator[tuple[Feed, Feed]]:
        nbytes = 0
        for feed, outputs in itertools.islice(self.samples(), EVIDENCE_SAMPLES):
            yield feed, outputs
            nbytes += sum(getattr(value, "nbytes", 0) for value in outputs.values())
            if nbytes > _EVIDENCE_BYTES:
                return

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

    def samples(self) -> Iterator[tuple[Feed, Feed]]:
        """Yield each feed with the original's outputs on it."""
        return zip(self.feeds, self.outputs(), strict=True)

    def measure(
        self, run: Callable[[Feed], dict[str, Any]], *, is_timed: bool = True
    ) -> Measurement:
        """Measure each output that `run` shares with the original and that is not random.

        After a lossy change, a random one is measured too if it is no longer finite. If it
        `is_timed`, a run that takes far longer than the original's is a `RunError`.
        """
        seconds = seconds_for_result(self._slowest) if is_timed else None

        def compare(feed: Feed, expected: Feed) -> Comparison:
            try:
                found = interruptibly(lambda: run(feed), seconds)
            except TimeoutError:
                raise RunError(f"it did not finish within {seconds:,.0f} s") from None
            comparison = self.judge.compare(feed, expected, found)
            for name in self._random * self.optimized:
                if has_non_finite(found.get(name)) and not has_non_finite(expected[name]):
                    meter = Meter(name)
                    meter.add(np.nan_to_num(found[name], posinf=0, neginf=0), found[name])
                    comparison.outputs[name] = Compared([meter])
            return comparison

        # A sample's logits are big, and none outlives its turn.
        return self.judge.measurement(list(itertools.starmap(compare, self.samples())))

    def record_of(self, measured: Measurement, complete: Status) -> Verification:
        """Only a result of which every output was judged gets the status `complete`."""
        errors, unchecked = [], list(self.unchecked)
        for output in measured.outputs:
            error = output.error()
            if self.is_meaningless:
                errors += [error] * bool(error.mismatch or error.new_non_finite)
            elif output.whole.size and not output.whole.finite and error.identical:
                unchecked.append(
                    f"The original's '{error.name}' holds only NaN or infinity on these inputs."
                )
            else:
                errors.append(error)
        status = Status.UNCHECKED if not errors else Status.PARTIAL if unchecked else complete
        inputs = "data" if self.on_users_data else "generated"
        record = Verification(status, None, inputs, len(self.feeds), errors, unchecked)
        record.on_own_text = self.on_own_text
        if self.optimized and measured.outputs:
            record.task = self._task_result(measured)
        if self.decoder and isinstance(task := measured.task, Language) and measured.scores:
            with_perplexity = self.on_users_data and bool(self.causal)
            record.language = task.predictions(measured.scores, with_perplexity=with_perplexity)
        return record

    def _task_result(self, measured: Measurement) -> TaskResult:
        """An agreement on generated inputs would read as a promise, and is not given."""
        task, scores = measured.task, measured.scores
        result = TaskResult(task.name, task.found_from, samples=len(scores) or len(self.feeds))
        if self.on_data and (found := measured.disagreement) is not None:
            low, high = found.interval()
            result.agreement, result.interval = 1 - found.value, [max(1 - high, 0), 1 - low]
            result.summary = f"{task.summary(scores)} ({task.interval_text(*result.interval)})"
        if self.on_data and scores:
            loss = task.loss(scores)
            result.loss, result.loss_interval = loss.value, list(loss.interval())
        return result
