"""`run`: carry out a recipe. Only work that the cache does not hold imports onnx."""

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from qwright.graph.cache import Cache, key_of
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
    }
    overrides = {key: value for key, value in given.items() if value is not None}
    loaded = load_recipe(recipe, output, data, overrides, eval_data)
    result = _with_cache(loaded, Cache.of_user()) if cache else _execute(loaded)
    result.report.notes[:0] = loaded.notes
    return result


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
