"""`run`: carry out a recipe. Only work that the cache does not hold imports onnx."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qwright.graph.cache import Cache, key_of
from qwright.graph.overwriting import paths_among, require_spared
from qwright.pipeline.recipes.recipe import Recipe, load_recipe
from qwright.pipeline.recipes.reuse import WholeRun
from qwright.pipeline.result import Result

if TYPE_CHECKING:
    from qwright.runtime.data import DataLike


def run(
    recipe: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    data: "DataLike | None" = None,
    tokenizer: str | None = None,
    preprocessor: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    verify: bool = True,
    verify_on: str | None = None,
    cache: bool = True,
    layers: bool = False,
    task: str | None = None,
    eval_data: "DataLike | None" = None,
    text_field: str | Iterable[str] = (),
    state: Mapping[str, str] | None = None,
) -> Result:
    """Take the steps of a TOML recipe or an Olive workflow, verify the result, and write it.

    An argument that is given overrides the recipe's key of that name. Raises `InputError` for bad
    input, and `VerificationError` if the result fails its check.
    """
    given = {
        "tokenizer": tokenizer,
        "preprocessor": preprocessor,
        "mean": None if mean is None else list(map(float, mean)),
        "std": None if std is None else list(map(float, std)),
        "verify": None if verify else False,
        "verify_on": verify_on,
        "layers": layers or None,
        "task": task,
        "text_field": [text_field] if isinstance(text_field, str) else list(text_field) or None,
        "state": dict(state) if state else None,
    }
    overrides = {key: value for key, value in given.items() if value is not None}
    loaded = load_recipe(recipe, output, data, overrides, eval_data)
    require_spared(inputs_of(loaded), *outputs_of(loaded))
    if loaded.writes_folder:
        from qwright.pipeline.recipes.folders import execute_on_folder

        result = execute_on_folder(loaded, cache=cache)
    else:
        result = _with_cache(loaded, Cache.of_user()) if cache else _execute(loaded)
    result.report.notes[:0] = loaded.notes
    result._inputs = inputs_of(loaded)
    return result


def inputs_of(recipe: Recipe) -> list[Path]:
    """Return the files and folders that a run reads, other than the model."""
    settings = recipe.document.tokenizer, recipe.document.preprocessor
    return paths_among(recipe.path, recipe.data, recipe.eval_data, *settings)


def outputs_of(recipe: Recipe) -> list[Path]:
    """Return the files that a run may write. Numbered sidecars are those that are there already."""
    if recipe.writes_folder:
        return [recipe.output]
    folder, name = recipe.output.parent, recipe.sidecar_name
    numbered = () if recipe.document.external_data.one_file else folder.glob("*.[0-9]*")
    return [recipe.output, folder / name, *(x for x in numbered if x.stem == name)]


def _with_cache(recipe: Recipe, cache: Cache) -> Result:
    # A mistake shows before any model is read or fetched, and good steps are not checked twice.
    document, has_data = recipe.document, [x is not None for x in (recipe.data, recipe.eval_data)]
    key = key_of("steps", document.steps, document.target, has_data)
    cache.memo(key, functools.partial(_count_steps, recipe))
    whole = WholeRun(recipe, cache) if WholeRun.can_name(recipe) else None
    result = (whole and whole.deliver()) or _execute(recipe, cache, whole)
    result.report.warnings += cache.warnings
    return result


def _count_steps(recipe: Recipe) -> int:
    from qwright.pipeline.recipes.steps import read_steps

    return len(read_steps(recipe))


def _execute(recipe: Recipe, cache: Cache | None = None, whole: WholeRun | None = None) -> Result:
    from qwright.pipeline.recipes.execution import execute

    return execute(recipe, cache, whole)
