"""The keys of a recipe, and errors that name the one at fault.

    version = 1
    model = "model.onnx"            # paths are relative to the recipe
    output = "out/model.onnx"

    [external-data]
    enabled = true

    [[steps]]
    command = "cast-io"             # with that command's own options: see `steps.py`
    from = "float16"
    optional = true                 # finding nothing to do is then a warning

Every key may be spelled with dashes or underscores.
"""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BeforeValidator, Field, FiniteFloat

from qwright.report import InputError, unknown_name

VERSION = 1

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
Name = Annotated[str, Field(pattern=r"^[^\x00]+$")]

_WANTED = {  # by the type of pydantic's error
    "bool_type": "true or false",
    "dict_type": "a table",
    "finite_number": "a finite number",
    "float_type": "a number",
    "greater_than_equal": "0 or more",
    "int_type": "a whole number",
    "list_type": "a list",
    "string_pattern_mismatch": "a name",
    "string_type": "a string",
}


def spelled(field: str) -> str:
    """An option's name on the command line, which is its key in a recipe."""
    return "from" if field == "source" else field.replace("_", "-")


class Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, frozen=True, alias_generator=spelled)


AnyTable = TypeVar("AnyTable", bound=Table)


class ExternalData(Table):
    enabled: bool | None = None  # by default, if the input has a sidecar or `name` is given
    name: Name | None = None  # by default, the output's name and ".data"
    size_threshold: Annotated[int, Field(ge=0)] = 1024  # bytes. Smaller tensors stay in the model.
    attributes: bool = True  # tensors in attributes, such as a Constant's, go out as well
    one_file: bool = True  # or else a file for each tensor

    @pydantic.field_validator("name")
    @classmethod
    def _lies_beside_the_model(cls, name: str | None) -> str | None:
        if name is not None and (name == ".." or PureWindowsPath(name).name != name):
            raise ValueError("a file's name, without a folder")
        return name


class Document(Table):
    version: int
    model: Name
    output: Name | None = None  # which `-o` then has to give
    target: str | None = None  # of each step that takes one and names none
    data: Name | None = None
    eval_data: Name | None = None
    task: str | None = None
    tokenizer: Name | None = None
    preprocessor: Name | None = None
    mean: OneOrMore[FiniteFloat] | None = None
    std: OneOrMore[FiniteFloat] | None = None
    text_field: OneOrMore[str] = []
    state: dict[str, str] | None = None
    verify: bool = True
    verify_on: str = "cpu"
    precompile: bool = False
    soc: Annotated[str | None, BeforeValidator(lambda x: str(x) if type(x) is int else x)] = None
    layers: bool = False
    min_sqnr: FiniteFloat | None = None
    min_agreement: FiniteFloat | None = None
    external_data: ExternalData = ExternalData()
    steps: list[dict[str, Any]]  # checked apart, since that has to import the verbs


def read_document(given: Mapping[str, Any]) -> Document:
    if "version" not in given:
        raise InputError(f"'version' is missing. Begin the recipe with: version = {VERSION}")
    if type(version := given["version"]) is int and version != VERSION:
        raise InputError(
            f"'version' is {version}, and this qwright reads only version {VERSION}."
            " Change it, or upgrade qwright."
        )
    return read_table(Document, given)


def read_table(table: type[AnyTable], given: Mapping[str, Any], path: str = "") -> AnyTable:
    """`path` is what precedes this table's keys in a message."""
    fields = {spelled(name): field.annotation for name, field in table.model_fields.items()}
    values: dict[str, Any] = {}
    for written, value in given.items():
        key = written.replace("_", "-")
        if key not in fields:
            raise unknown_name("key", path + written, [path + known for known in fields])
        if key in values:
            raise InputError(f"'{path}{key}' is given in two spellings. Remove one.")
        if isinstance(inner := fields[key], type) and issubclass(inner, Table):
            if not isinstance(value, dict):
                raise InputError(f"'{path}{key}' must be a table. Put its keys under [{key}].")
            value = read_table(inner, value, f"{path}{key}.")
        values[key] = value
    try:
        return table.model_validate(values)
    except pydantic.ValidationError as error:
        raise InputError(_explained(error.errors()[0], path)) from error


def _explained(fault: Mapping[str, Any], path: str) -> str:
    key, *inside = fault["loc"]
    if fault["type"] == "missing":
        return f"'{path}{key}' is missing. Add it."
    wanted = _WANTED.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
    is_item = inside and inside[-1] not in ("str", "int")  # pydantic names the branch of a union
    subject = f"{'each value of ' * bool(is_item)}'{path}{key}'"
    return f"{subject} must be {wanted}, not {fault['input']!r:.60}."
