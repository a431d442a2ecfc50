"""The float model's own texts, and how far another version of the model follows them."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qwright.graph.bundle import Bundle
from qwright.graph.load import Source
from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import Array
from qwright.pipeline.folders.generative import Route, loader
from qwright.pipeline.job import Job
from qwright.pipeline.timing import time_both
from qwright.pipeline.workload import workload_of
from qwright.report import Example, InputError, Progress, Report, TaskResult, counted, progress
from qwright.rewrite.driver import rewrite
from qwright.rewrite.rules import select
from qwright.runtime.data import Data, DataLike, DataOptions, read_data
from qwright.runtime.generation import Client, Run
from qwright.runtime.holding_back import digest_of_feed, spread
from qwright.runtime.joining import teacher_forced, without_unread_inputs
from qwright.runtime.readers.spool import Spool
from qwright.runtime.readers.tokenizing import load_tokenizer
from qwright.runtime.session import Feed, RunError
from qwright.targets import target_named
from qwright.verification.bar import Bar
from qwright.verification.speed import THREADS
from qwright.verification.verify import Verdict, Verifier

_PRUNING = ("inline-if", "remove-dead-node", "remove-identity", "remove-unused-initializer")
_LONG_PROMPT = 64  # tokens. To calibrate on, a text of this length needs no continuation.
_EXAMPLES = 6


@dataclass
class Texts:
    """`job` has the graphs joined into one, on which a text is a sample like any other."""

    bundle: Bundle
    route: Route
    options: DataOptions
    job: Job
    _generated: dict[bytes, Array] = field(default_factory=dict)  # each text's new tokens

    @staticmethod
    def of(
        bundle: Bundle, route: Route, scratch: Path, options: DataOptions, task: str | None
    ) -> "Texts":
        encoder = bundle.graphs[route.encoder].skeleton if route.encoder else None
        model = teacher_forced(route.generation, bundle.graphs[route.first].skeleton, encoder)
        rewrite(model, [rule for rule in select() if rule.name in _PRUNING], target_named("onnx"))
        without_unread_inputs(model)
        source, home = Source(Skeleton.of(model)), (bundle.root / route.first).parent
        scratch = Path(tempfile.mkdtemp(dir=scratch))
        job = Job(source, source.load(), None, scratch, None, {}, None, task, home=home)
        return Texts(bundle, route, replace(options, beside=home), job)

    def prompts(self, data: DataLike | None, name: str = Data.name) -> Data | None:
        if data is None:
            return None
        reader = self.bundle.graphs[self.route.encoder or self.route.first].load()
        found = read_data(data, reader, self.options)
        feeds = Spool(self._known(self.route.generation.prompt_of(feed)) for feed in found.feeds)
        return replace(found, feeds=feeds, name=name)

    def continued(self, prompts: Data, most: int | None = None) -> Data:
        """Let the original generate. If only the `most` are wanted, they are to calibrate on."""
        prompts = prompts.take(spread(len(prompts.feeds), most or len(prompts.feeds)))
        if self.is_too_big:
            return prompts
        generation, client = self.route.generation, self.route.client(self.load_original)
        step = Progress("Generating text", len(prompts.feeds))

        def texts() -> Iterator[Feed]:
            for index, prompt in enumerate(prompts.feeds):
                if most and prompt[generation.ids].shape[1] >= _LONG_PROMPT:
                    yield prompt
                    continue
                with _blaming_the_data(prompts.numbers[index]):
                    text, tokens = generation.generate(client, prompt)
                self._generated[digest_of_feed(text := self._known(text))] = tokens
                yield text

        return replace(prompts, feeds=Spool(step.counting(texts())))

    @property
    def is_too_big(self) -> bool:
        """Whether the original is never loaded whole. Its prompts are then the texts."""
        return self.job.is_big and self.route.encoder is None

    @property
    def load_original(self) -> Callable[[str], Run]:
        return loader(self.bundle.root.joinpath)

    def prompt_length(self, text: Feed) -> int:
        """Of a text that the model did not write, the last few tokens stand for its own."""
        length, tokens = text[self.route.generation.ids].shape[1], self._tokens_of(text)
        if tokens is not None:
            return int(length + 1 - tokens.shape[1])
        return 1 if self.route.encoder else max(1, length - 4)

    def judge(self, route: Route, path_of: Callable[[str], Path], bar: Bar | None) -> Verdict:
        """Run another version token by token along the original's texts. No `bar` asks nothing."""
        progress("Verifying the result, token by token")
        reference, logits = self.job.reference(optimized=True), self.route.generation.first.logits
        client, lengths = (
            functools.cache(lambda: route.client(loader(path_of))),
            (outputs[logits].shape[1] for outputs in reference.outputs()),
        )
        is_same: list[tuple[Feed, bool]] = []

        def run(text: Feed) -> dict[str, Any]:
            found = route.generation.follow(client(), text, prompt := self.prompt_length(text))
            if (tokens := self._tokens_of(text)) is not None:
                chosen = (
                    route.generation.decoding.choose(
                        found[:, n - tokens.shape[1]], prompt + n, prompt
                    )
                    for n in range(tokens.shape[1])
                )
                is_same.append((text, all(map(np.array_equal, chosen, tokens.T))))
            return {logits: found[:, -next(lengths) :]}  # a graph may give only the last

        verifier = Verifier(self.job.source.skeleton, reference, self.job.scratch, bar or Bar())
        verdict = verifier.verify_run(run, is_judged=bar is not None)
        if is_same and (task := verdict.record.task) is not None:
            self._enter_outputs(task, is_same, route, client())
        return verdict

    def time(self, report: Report, route: Route, path_of: Callable[[str], Path]) -> None:
        """Time both versions as they write the same text."""
        if (workload := workload_of(self.job, self.job.reference(optimized=True))) is None:
            return
        text = workload.feed
        prompt = self.prompt_length(text)

        def load(own: Route, path_of: Callable[[str], Path]) -> tuple[Any, Any]:
            client = own.client(loader(path_of, threads=THREADS))
            return lambda feed: own.generation.follow(client, feed, prompt), dict

        sides = (self.route, self.bundle.root.joinpath), (route, path_of)
        time_both(report, workload, [functools.partial(load, *x) for x in sides], [], seconds=2)
        count = text[self.route.generation.ids].shape[1] + 1 - prompt
        report.notes.append(f"The latency is that of generating {counted(count, 'token')}.")

    def _known(self, text: Feed) -> Feed:
        return {name: text[name] for name in self.job.signature.inputs}

    def _tokens_of(self, text: Feed) -> Array | None:
        return self._generated.get(digest_of_feed(text))

    def _enter_outputs(
        self, task: TaskResult, is_same: Sequence[tuple[Feed, bool]], route: Route, client: Client
    ) -> None:
        count = sum(same for _, same in is_same)
        task.identical_outputs = count / len(is_same)
        outputs = f"{count:,} of {counted(len(is_same), 'greedy output')} identical"
        task.summary = "; ".join(filter(None, (task.summary, outputs)))
        alike = [text for text, same in is_same if same][:2]
        differing = [text for text, same in is_same if not same][: _EXAMPLES - len(alike)]
        decode = self._decoder()
        for text in (*differing, *alike):
            prompt = route.generation.beginning_of(text, self.prompt_length(text))
            own, ids = self._tokens_of(text), prompt.get("input_ids")
            assert own is not None
            other = route.generation.generate(client, prompt)[1]
            task.examples.append(
                Example(None if ids is None else decode(ids), decode(own), decode(other))
            )

    def _decoder(self) -> Callable[[Array], str]:
        """Without a tokenizer, the ids themselves are shown."""
        try:
            tokenizer = load_tokenizer(
                self.bundle.root, self.options, None, lambda _: None
            ).tokenizer
        except InputError:
            return lambda ids: " ".join(map(str, ids[0]))
        return lambda ids: str(tokenizer.decode(ids[0].tolist())).strip()


@contextlib.contextmanager
def _blaming_the_data(number: int) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise InputError(
            f"The original model fails to generate from sample {number} of the data: {error}."
            " Check that the data is what the model expects."
        ) from error
