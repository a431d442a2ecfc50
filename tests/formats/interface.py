"""All that is public, as plain data. `python -m tests.formats.interface` prints it."""

import dataclasses
import inspect
import json
import typing

import typer

import qwright
from qwright.cli.commands import app
from qwright.rewrite.rule import REGISTRY
from qwright.rewrite.rules import FAMILIES  # noqa: F401 (which registers the rules)


def parameters(function):
    """Each as it is declared, without its type."""
    found = inspect.signature(function).parameters.values()
    return [f"{each.kind.name.lower()} {each.replace(annotation=each.empty)}" for each in found]


def report_fields(record, path=""):
    if not dataclasses.is_dataclass(record):
        return [name for inner in typing.get_args(record) for name in report_fields(inner, path)]
    hints = typing.get_type_hints(record)
    own = {f"{path}.{field.name}": hints[field.name] for field in dataclasses.fields(record)}
    is_repeated = path.endswith((".on_cpu", ".parts"))  # a record within its like
    inner = (x for name, hint in own.items() if not is_repeated for x in report_fields(hint, name))
    return [*own, *inner]


def interface():
    found = {"rules": sorted(REGISTRY), "report": report_fields(qwright.Report)}
    for module in (qwright, qwright.kernels):
        found[module.__name__] = list(module.__all__)
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                found[f"{module.__name__}.{name}"] = parameters(function)
    for name, command in typer.main.get_command(app).commands.items():
        found[f"qwright {name}"] = [flag for each in command.params for flag in each.opts]
    return found


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
