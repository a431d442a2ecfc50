"""Deliver the files and report of an earlier run on the same inputs, without importing onnx."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from qwright.graph import hub
from qwright.graph.cache import Cache, Entry, key_of
from qwright.graph.digests import digest_of, digest_of_file
from qwright.graph.overwriting import SETTINGS
from qwright.graph.placing import check_replaceable, place, scratch_folder
from qwright.pipeline.recipes.recipe import Recipe
from qwright.pipeline.recipes.reports import dump_report, load_report
from qwright.pipeline.result import Result
from qwright.report import InputError, Report, progress

# Their content counts in their place.
_NAMES = {"model", "output", "data", "eval_data", "tokenizer", "preprocessor"}
REUSED_NOTE = "Nothing has changed since an earlier run, whose result and figures these are."


class WholeRun:
    """The cache's entry for a recipe's result."""

    def __init__(self, recipe: Recipe, cache: Cache) -> None:
        progress("Reading the inputs")
        self._recipe, self._cache = recipe, cache
        name = recipe.document.model
        self._is_remote = name.startswith(hub.PREFIX)
        self._model = hub.HubFile.named(name).download() if self._is_remote else Path(name)
        locations = cache.memo(
            key_of("sidecars", cache.digests.file(self._model), self._model.suffix),
            lambda: _sidecar_locations(name, self._model),
        )
        self._sidecars = [self._model.parent / location for location in locations]
        self._inputs = self._digest_of_inputs()

    @staticmethod
    def can_name(recipe: Recipe) -> bool:
        """Samples from Python have a digest only once they are fitted to the model."""
        return all(isinstance(x, str | os.PathLike | None) for x in (recipe.data, recipe.eval_data))

    def deliver(self) -> Result | None:
        output = self._recipe.output
        with scratch_folder(output) as scratch:
            found = (self._cache.fetch(self._key(with_sidecar=x), scratch) for x in (False, True))
            if (entry := next(filter(None, found), None)) is None:
                return None
            names, (model, *copies) = entry.record["sidecars"], entry.files
            weights = {path.resolve() for path in self._sidecars}
            check_replaceable(output, names, self._model, weights)
            progress(f"Writing {output}")
            sidecars = [c.rename(scratch / name) for c, name in zip(copies, names, strict=True)]
            place(model, sidecars, output)
        report = load_report(entry.record["report"])
        report.before.path, report.after.path = self._recipe.document.model, str(output)
        for step in report.steps:
            step.cached = True
        report.notes.insert(0, REUSED_NOTE)
        return Result(None, report, output)

    def keep(self, model: Path, sidecars: Sequence[Path], report: Report) -> None:
        if self._digest_of_inputs() == self._inputs:  # or else it is unknown which were read
            record = {"sidecars": [path.name for path in sidecars], "report": dump_report(report)}
            key = self._key(with_sidecar=bool(sidecars))
            self._cache.store(key, Entry(record, [model, *sidecars]))

    def _key(self, *, with_sidecar: bool) -> str:
        """A model holds its sidecar's name. Without one, it serves for any output of its kind."""
        recipe = self._recipe
        settings = recipe.document.model_dump(exclude=_NAMES)
        name = recipe.sidecar_name if with_sidecar else None
        return key_of("result", self._inputs, settings, recipe.output.suffix, name)

    def _digest_of_inputs(self) -> str:
        digests, recipe = self._cache.digests, self._recipe
        model = [digests.file(path) for path in (self._model, *self._sidecars)]
        samples = [
            digests.tree(Path(os.path.expanduser(x)))  # noqa: PTH111 (Path's may raise)
            if isinstance(x, str | os.PathLike)
            else None
            for x in (recipe.data, recipe.eval_data)
        ]
        named = (recipe.document.tokenizer, recipe.document.preprocessor) if any(samples) else ()
        return digest_of(model, samples, [self._settings(name) for name in (None, *named)])

    def _settings(self, name: str | None) -> list[str | None]:
        """Of every file that the readers may take from beside the model, or from a named place."""
        if name is None and self._is_remote:
            return [str(self._model)]  # which names the repository's commit
        if name is not None and name.startswith(hub.PREFIX):
            return [_commit_of(name)]
        path = self._model if name is None else Path(name)
        folders = [path, *path.absolute().parents[:2]]
        files = [*[path] * (name is not None), *(x / file for x in folders for file in SETTINGS)]
        return list(map(self._cache.digests.file, files))


def _commit_of(name: str) -> str | None:
    """Return the place in the cache of a tokenizer's or preprocessor's file, which names it."""
    for file in ("tokenizer.json", "preprocessor_config.json", "config.json"):
        with contextlib.suppress(InputError):  # which the reader reports, if the data needs it
            if remote := hub.HubFile.meant_by(name, file):
                path = remote.download()
                return f"{path}:{digest_of_file(path)}"
    return None


def _sidecar_locations(name: str, file: Path) -> list[str]:
    """As the model writes them: a link among them may point elsewhere the next time."""
    from qwright.graph import wire
    from qwright.graph.load import open_model
    from qwright.graph.parse import parse
    from qwright.graph.walk import inline_only_tensors, proto_tensors

    open_model(name)  # which refuses those that lie elsewhere, and fetches a hub's
    proto = parse(file)
    tensors = (*proto_tensors(proto), *inline_only_tensors(proto))
    found = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return sorted(found - {wire.THIS_FILE})
