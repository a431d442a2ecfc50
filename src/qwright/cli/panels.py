"""Help that lists a command's options in panels, with the most needed first."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

_ARGUMENTS, _OTHERS = "Arguments", "Other options"
_PANELS = {
    "Main options": "--output --data --to --target",
    "Goals": "--min-agreement --min-sqnr --max-size --prefer --effort --latency-at",
    "Reading the data": "--eval-data --task --tokenizer --text-field --preprocessor --mean --std"
    " --state",
    "The graph": "--keep --allow --skip --dim",
    "int8 activations": "--activations --ranges --calibration --reduce-range",
    "Weights in blocks": "--weight-only --block-size --symmetric --accuracy-level",
    "Verification and deployment": "--no-verify --verify-on --precompile --soc --layout",
    "The report": "--layers --json --report --quiet --verbose",
}
_PANEL_OF = {flag: title for title, flags in _PANELS.items() for flag in flags.split()}


class CommandWithPanels(TyperCommand):
    """Typer has panels only in its rich help, which is slower to start."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = defaultdict(list)
        for parameter in self.get_params(ctx):
            if (row := parameter.get_help_record(ctx)) is not None:
                is_argument = parameter.param_type_name == "argument"
                title = _ARGUMENTS if is_argument else _PANEL_OF.get(parameter.opts[0], _OTHERS)
                rows[title].append(row)
        for title in (_ARGUMENTS, *_PANELS, _OTHERS):
            if rows[title]:
                with formatter.section(title):
                    formatter.write_dl(rows[title])
