"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from qwright.report import InputError

MODEL_HELP = "An .onnx or .onnxtxt file, a model's folder, or hf://OWNER/REPO[/FILE]."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Output = Annotated[
    str,
    typer.Option("--output", "-o", metavar="OUT", help="The file or folder to write."),
]
Target = Annotated[
    str,
    typer.Option(
        "--target", metavar="T", help="onnx (any runtime), cpu (ONNX Runtime), qnn or webgpu."
    ),
]
Data = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="Real inputs: arrays, images, recordings, or text."),
]
EvalData = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="Inputs that only judge. All of --data is then fitted to."),
]
Task = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="What the model is for, in place of a guess: classification, ranking, embedding,"
        " language, generation, transcription, detection, segmentation, audio or tensor.",
    ),
]
Tokenizer = Annotated[
    str | None, typer.Option(metavar="NAME", help="For text: a tokenizer.json or a hub repository.")
]
Preprocessor = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="For images or sound: a preprocessor_config.json, timm's config.json or a repository.",
    ),
]
TextField = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The JSON field or column with the text. Twice for a pair."),
]
State = Annotated[
    list[str] | None,
    typer.Option(metavar="INPUT=OUTPUT", help="For a streaming model: feed this output back."),
]
Layout = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="transformers.js: write the folder as that looks for it."),
]
PerChannel = Annotated[
    str | None, typer.Option(metavar="R,G,B", help="For images, on pixels scaled to 0..1.")
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N", help="Fix a symbolic dim. Repeatable."),
]
LatencyAt = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=N", help="Time at this size of a dim, which stays symbolic."),
]
Allow = Annotated[
    list[str] | None, typer.Option(metavar="RULE", help="Also apply this rule. Repeatable.")
]
Skip = Annotated[
    list[str] | None, typer.Option(metavar="RULE", help="Do not apply this rule. Repeatable.")
]
NoVerify = Annotated[bool, typer.Option("--no-verify", help="Write the result without checks.")]
VerifyOn = Annotated[
    str, typer.Option(metavar="WHERE", help="cpu, or target: on the qnn or webgpu back end.")
]
Precompile = Annotated[
    bool, typer.Option("--precompile", help="For qnn: write the compiled context binary.")
]
Soc = Annotated[
    str | None, typer.Option("--soc", metavar="MODEL", help="For qnn: the chip, such as SM8650.")
]
Layers = Annotated[
    bool, typer.Option("--layers", help="Find the layers that the error comes from.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")]
ReportFile = Annotated[
    Path | None,
    typer.Option(
        "--report",
        metavar="FILE",
        help="Also save the report: as a page if FILE is *.html, or as JSON.",
    ),
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print every detail.")]


def sizes(settings: list[str] | None, option: str = "--dim") -> dict[str, int]:
    """A symbol's name may itself hold `=`."""
    sizes: dict[str, int] = {}
    for setting in settings or ():
        name, _, size = (part.strip() for part in setting.rpartition("="))
        if not (name and size.isdecimal() and len(size) < 100) or sizes.setdefault(
            name, int(size)
        ) != int(size):
            raise InputError(
                f"{option} {setting} must be NAME=N, once for each name, as in batch=1."
            )
    return sizes


def data_options(
    tokenizer: str | None,
    preprocessor: str | None,
    mean: str | None,
    std: str | None,
    text_field: list[str] | None,
    state: list[str] | None,
) -> dict[str, Any]:
    pairs = [setting.partition("=") for setting in state or ()]
    if not all(map(all, pairs)):
        raise InputError("--state takes INPUT=OUTPUT, as in --state h0=hn.")
    try:
        numbers = [
            None if text is None else [float(x) for x in text.split(",")] for text in (mean, std)
        ]
    except ValueError as error:
        raise InputError("--mean and --std take numbers between commas: 0.5,0.5,0.5.") from error
    return {
        "tokenizer": tokenizer,
        "preprocessor": preprocessor,
        "mean": numbers[0],
        "std": numbers[1],
        "text_field": text_field or (),
        "state": {given.strip(): output.strip() for given, _, output in pairs},
    }
