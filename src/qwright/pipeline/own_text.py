"""A language model's own text: samples where the user gave none, and more where there are few."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import Array
from qwright.pipeline.converting import Conversion
from qwright.pipeline.job import Job, start
from qwright.quantization.allocation.goal import Goal
from qwright.quantization.calibration.cache import StatisticsCache
from qwright.quantization.settings import Settings
from qwright.report import NothingToDo, Progress, counted
from qwright.runtime.data import Data
from qwright.runtime.decoder import Decoder
from qwright.runtime.decoding import Decoding
from qwright.runtime.generation import Client, Generation, Interface, Run, can_generate
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed, RunError, Session
from qwright.runtime.signature import InputRole
from qwright.runtime.writing import LENGTH, Writer
from qwright.targets import target_named
from qwright.verification.language import is_causal

_TEXTS = {"low": 0, "normal": 128, "high": 512}  # to calibrate on, by effort
_JUDGING = 16
_SEED, _JUDGING_SEED = 0, 1
_ENOUGH = 2  # times the tokens that the model would write. So many of the user's need no more.
_LEAST_ROOM, _ROOM = 192 << 20, 0.03  # for a step's outputs: bytes, or a share of the model's


@dataclass(frozen=True)
class Author:
    """The graphs that write: one for the prompt, and one for each later token."""

    generation: Generation
    first: Path
    later: Path

    @staticmethod
    def of(job: Job) -> "Author | None":
        """Return it for a model of one file, which has not been edited yet."""
        if Decoder.of(job.model, job.signature) is None or job.dim:
            return None
        if (graph := Interface.of(job.model)) is None or not can_generate(graph, has_encoder=False):
            return None
        if any(
            len(x.sizes) > 2 for x in job.signature.inputs.values() if x.role is not InputRole.CACHE
        ):
            return None
        decoding = Decoding(None, (), 0, None)
        return Author(Generation(graph, graph, decoding), job.original, job.original)


@dataclass(frozen=True)
class OwnText:
    fitted: Sequence[Feed] = ()
    judging: Sequence[Feed] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def own_text(
    job: Job, author: Author | None, fitted: Data | None, settings: Settings, cache: StatisticsCache
) -> OwnText:
    """Return the texts that a run needs beside the user's. `job.data` has those that judge."""
    if author is None or not (count := _texts_wanted(job, author, fitted, settings)):
        return OwnText()
    generation, judging = author.generation, _JUDGING * (job.data is None)
    try:
        written = cache.of(job.model, ()).tensors(
            ("own text", count, judging, _first_token(job)),
            lambda: _write(job, author, count, judging),
        )
    except RunError as error:
        warning = f"The model could not write text to calibrate on: {error}."
        return OwnText(warnings=[warning] * (fitted is None))

    def feeds(name: str) -> Sequence[Feed]:
        texts = (generation.text_of(ids.numpy()) for ids in written.get(name, ()))
        return Spool({key: text[key] for key in job.signature.inputs} for text in texts)

    if not (tokens := sum(ids.size for ids in written.get("fitted", ()))):
        return OwnText()
    note = f"The model wrote {counted(tokens, 'token')} of text to calibrate on"
    if fitted is not None:
        note += " beside yours, so that it holds up on other kinds of text."
    else:
        note += ", and other text to be judged on." if judging else "."
    return OwnText(feeds("fitted"), feeds("judging"), [note])


def _texts_wanted(job: Job, author: Author, fitted: Data | None, settings: Settings) -> int:
    generation, count = author.generation, _TEXTS[settings.effort]
    is_language = generation.encoder is None and job.task in (None, "language")
    if not (is_language and settings.integer_format):
        return 0
    if fitted is not None:
        given = sum(feed[generation.ids].size for feed in fitted.feeds)
        if settings.bits == 8 or job.is_big or fitted.stream or given >= _ENOUGH * count * LENGTH:
            return 0
    return count if generation.later.cache and not job.is_big else count // 2


def _first_token(job: Job) -> int | None:
    token = job.config.get("bos_token_id")
    return token if isinstance(token, int) and token >= 0 else None


def _write(job: Job, author: Author, count: int, judging: int) -> Iterator[tuple[str, Array]]:
    """Yield batches of tokens. A masked language model, which cannot write, gives none."""
    generation, room = author.generation, max(_LEAST_ROOM, int(_ROOM * job.summary().bytes))
    runs = {file: _load(job, file) for file in dict.fromkeys((author.first, author.later))}
    client = Client(None, runs[author.first], runs[author.later])
    writer = Writer(generation, client, room, _first_token(job))
    rows = writer.fixed_rows or 1
    if not (generation.later.cache or _is_causal(job, generation, client.first, rows)):
        return
    counts = {"fitted": (count, _SEED), "judging": (judging, _JUDGING_SEED)}
    step = Progress("Writing text", count + judging)
    for name, (own, seed) in counts.items():
        texts = list(step.counting(writer.texts(-(-own // rows) * rows, seed)))
        if texts and not generation.later.cache:  # it has only seen the pieces, which are shorter
            client.first(generation.text_of(np.stack(texts[:rows])))
        yield from ((name, np.stack(texts[i : i + rows])) for i in range(0, len(texts), rows))


def _is_causal(job: Job, generation: Generation, run: Callable[[Feed], Feed], rows: int) -> bool:
    decoder, feed = Decoder.of(job.model), generation.text_of(np.tile(np.arange(3), (rows, 1)))
    return bool(decoder and is_causal(decoder, run, feed, run(feed)[decoder.logits]))


def _load(job: Job, file: Path) -> Run:
    """A big model does not fit in memory, so a copy with 4-bit weights writes for it."""
    if job.is_big:
        output = Path(tempfile.mkdtemp(dir=job.scratch), file.name)
        with start(file, output, None) as own, contextlib.suppress(NothingToDo):
            settings = Settings(target_named("cpu"), to="int4", effort="low")
            conversion = Conversion(own, settings, None, StatisticsCache(own.scratch), False)
            conversion.prepare()
            conversion.carry_out(conversion.quantizer(Goal()), {})
            file = job.draft(Skeleton.of(own.model)).written()
    return Session(file, optimized=True, spins=False).run
