"""A recipe's steps. Their keys come from the verbs' signatures, and the verbs judge the values.

So a verb's new option is a recipe's too, and a new verb needs only its line in `COMMANDS`.
"""

import functools
import inspect
import operator
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import pydantic

import qwright
from qwright.graph.load import ModelLike
from qwright.graph.opset import OLDEST
from qwright.pipeline.arguments import data_options
from qwright.pipeline.recipes.recipe import Recipe, blaming
from qwright.pipeline.recipes.schema import Document, OneOrMore, Table, read_table, spelled
from qwright.pipeline.result import Result
from qwright.report import InputError, NothingToDo, listed, unknown_name
from qwright.runtime.data import DataLike, DataOptions
from qwright.shapes import fix_dims
from qwright.targets import target_named

COMMANDS = {
    "optimize": "optimize",
    "quantize": "quantize",
    "cast-io": "cast_io",
    "shapes": "infer_shapes",
}
_OF_THE_RECIPE = Document.model_fields.keys() - {"target", "min_sqnr", "min_agreement", "task"}
READING = ("tokenizer", "preprocessor", "mean", "std", "text_field", "state")
_NOT_IN_TOML = ("metric", "cache")  # a function, and an option of the whole run


@dataclass(frozen=True)
class Step:
    number: int
    command: str
    options: Mapping[str, Any]  # by the verb's names, with its defaults
    optional: bool = False

    def __str__(self) -> str:
        return f"step {self.number} ({self.command})"

    @property
    def calibrates(self) -> bool:
        """The other verbs read data only to verify."""
        return self.command == "quantize"

    @property
    def dim(self) -> Mapping[str, int]:
        return self.options.get("dim") or {}

    @property
    def latency_at(self) -> Mapping[str, int]:
        return self.options.get("latency_at") or {}

    @property
    def min_sqnr(self) -> float | None:
        return self.options.get("min_sqnr")

    @property
    def min_agreement(self) -> float | None:
        return self.options.get("min_agreement")

    def aiming_at(self, least: float | None, goal: str = "min_agreement") -> "Step":
        """Return this step with the recipe's goal, if it can search and has no goal of its own."""
        if not self.calibrates or self.options[goal] is not None:
            return self
        return self.with_options({goal: least})

    def with_options(self, options: Mapping[str, Any]) -> "Step":
        """Return this step with those of the options that its verb takes."""
        taken = inspect.signature(_verb(self.command)).parameters
        return replace(
            self, options={**self.options, **{x: options[x] for x in options if x in taken}}
        )

    def call(
        self,
        model: ModelLike,
        output: Path | None,
        data: DataLike | None,
        eval_data: DataLike | None = None,
        *,
        verify: bool = False,
        task: str | None = None,
        cache: bool = False,
    ) -> Result:
        """A step with a bar of its own is always verified."""
        verb = _verb(self.command)
        verify = verify or (self.min_sqnr, self.min_agreement) != (None, None)
        if not self.calibrates:
            data = (data if eval_data is None else eval_data) if verify else None
        shared = {"data": data, "eval_data": eval_data, "verify": verify, "cache": cache}
        taken = inspect.signature(verb).parameters
        options = {**self.options, **{key: shared[key] for key in shared if key in taken}}
        if "task" in options:
            options["task"] = options["task"] or task
        return verb(model, output, **options)


def read_steps(recipe: Recipe) -> list[Step]:
    """Raises for all that can be known to be wrong without the model."""
    document, steps = recipe.document, []
    if document.target is not None:
        with blaming(f"{recipe.path}, key 'target'"):
            target_named(document.target)
    for number, given in enumerate(document.steps, 1):
        with blaming(f"{recipe.path}, step {number}"):
            command = _command(given)
        with blaming(f"{recipe.path}, step {number} ({command})"):
            step = _read_step(number, command, given, document.target)
        _check_values(step, recipe)
        steps.append(step)
    return steps


def options_of(document: Document) -> DataOptions:
    return data_options(*(getattr(document, key) for key in READING))


def settle_dims(step: Step, model: ir.Model) -> tuple[Step, list[str]]:
    """Fix the step's dims in `model`. An optional step drops unknown ones, with a warning."""
    kept: dict[str, int] = {}
    warnings = []
    for sizes in [{name: size} for name, size in step.dim.items()] if step.optional else [step.dim]:
        try:
            fix_dims(model, sizes)
            kept |= sizes
        except NothingToDo as error:
            if not step.optional:
                raise
            warnings.append(f"In {step}, a size was not fixed. {error}")
    return replace(step, options={**step.options, "dim": kept}) if warnings else step, warnings


def _verb(command: str) -> Callable[..., Result]:
    return typing.cast(Callable[..., Result], getattr(qwright, COMMANDS[command]))


def _command(given: Mapping[str, Any]) -> str:
    if "command" not in given:
        raise InputError(f"'command' is missing. Choose from: {listed(COMMANDS)}.")
    if (command := str(given["command"]).replace("_", "-")) not in COMMANDS:
        raise unknown_name("command", str(given["command"]), COMMANDS)
    return command


def _read_step(number: int, command: str, given: Mapping[str, Any], target: str | None) -> Step:
    for key in given:
        if key.replace("-", "_") in _OF_THE_RECIPE:
            raise InputError(f"'{key}' is for the whole recipe. Move it above the first table.")
    options = dict(read_table(_table_of(command), given))
    if target is not None and "target" in options and "target" not in given:
        options["target"] = target
    del options["command"]
    optional = options.pop("optional")
    return Step(number, command, options, optional)


@functools.cache
def _table_of(command: str) -> type[Table]:
    verb = _verb(command)
    hints = typing.get_type_hints(verb)
    fields: dict[str, Any] = {
        name: (_as_written(hints[name]), parameter.default)
        for name, parameter in inspect.signature(verb).parameters.items()
        if name not in _OF_THE_RECIPE and name not in _NOT_IN_TOML
    }
    return pydantic.create_model(
        command, __base__=Table, command=(str, ...), optional=(bool, False), **fields
    )


def _as_written(hint: Any) -> Any:
    """The type that TOML gives for a parameter. It has no None, and a list may be one item."""
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    choices = typing.get_args(hint) if is_union else (hint,)
    for choice in choices:
        if typing.get_origin(choice) is Mapping:
            return types.GenericAlias(dict, typing.get_args(choice))
        if typing.get_origin(choice) in (Iterable, Sequence):
            return OneOrMore[typing.get_args(choice)[0]]  # type: ignore[misc]
    plain = [choice for choice in choices if choice in (str, int, float, bool)]
    return functools.reduce(operator.or_, plain)


class _Accepted(Exception):
    pass


class _NoModel(os.PathLike[str]):
    """A verb checks its options before it opens the model. This stops it there."""

    def __fspath__(self) -> str:
        raise _Accepted


def _check_values(step: Step, recipe: Recipe) -> None:
    def complaint(without: str | None = None) -> str | None:
        options = {name: value for name, value in step.options.items() if name != without}
        try:
            replace(step, options=options).call(_NoModel(), None, recipe.data, recipe.eval_data)
        except _Accepted:
            return _beyond_the_verb(options)
        except InputError as error:
            return str(error)
        raise AssertionError(f"{step} did not open its model")

    if (found := complaint()) is not None:
        keys = [f"'{spelled(name)}'" for name in step.options if complaint(name) != found]
        where = f", key{'s' * (len(keys) > 1)} {' and '.join(keys)}" if keys else ""
        raise InputError(f"{recipe.path}, {step}{where}: {found}")


def _beyond_the_verb(options: Mapping[str, Any]) -> str | None:
    """`optimize` sees this only with the model in hand."""
    newest, opset = onnx.defs.onnx_opset_version(), options.get("opset")
    if opset is None or OLDEST <= opset <= newest:
        return None
    return f"There is no opset {opset} to convert to. Choose {OLDEST} to {newest}."
