"""No output may replace a file that the run reads, other than the model itself."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from qwright.report import InputError

# These are read from beside a model or a tokenizer without being named.
SETTINGS = (
    "chat_template.jinja",
    "config.json",
    "genai_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_REPORT = b'{\n  "version": '  # as one in JSON begins


def paths_among(*arguments: object) -> list[Path]:
    """Return those of a verb's arguments that may name a file or a folder."""
    names = (x for x in arguments if isinstance(x, str | os.PathLike))
    return [Path(os.path.expanduser(x)).absolute() for x in names]  # noqa: PTH111 (Path's may raise)


def replaces_input(output: Path, inputs: Iterable[Path]) -> bool:
    """Return whether the output is one of the inputs, data in a folder among them, or a config."""
    if not os.path.isfile(output):  # noqa: PTH113 (Path's raises on a name that is too long)
        return False
    is_config = output.name in SETTINGS or output.resolve().name in SETTINGS
    return is_config or any(_holds(given, output) for given in inputs)


def require_spared(inputs: Sequence[Path], *outputs: Path) -> None:
    for output in outputs:
        if replaces_input(output, inputs):
            raise InputError(
                f"Writing {output} would overwrite an input of this run. Choose another name."
            )


def _holds(given: Path, file: Path) -> bool:
    if not os.path.isdir(given):  # noqa: PTH112
        return os.path.isfile(given) and given.samefile(file)  # noqa: PTH113
    with file.open("rb") as content:
        is_report = content.read(len(_REPORT)) == _REPORT
    is_ours = is_report or file.suffix.lower() in (".onnx", ".data", ".html", ".htm")
    return not is_ours and any(
        entry.is_file() and entry.samefile(file) for entry in given.rglob("*")
    )
