"""The list of rules, for `qwright rules` and for the manual."""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from qwright.cli.presentation import Presentation, printing
from qwright.cli.text import console, table
from qwright.rewrite.rule import Rule
from qwright.rewrite.rules import all_rules
from qwright.targets import TARGETS


def print_rules(*, as_json: bool, report_file: Path | None = None) -> None:
    presentation = Presentation(as_json, report_file, quiet=False, verbose=False, other_files=[])
    with presentation.guarded():
        with printing():
            if as_json:
                print(_as_json())
            else:
                _print_table()
        presentation.save(as_page=_as_page, as_json=_as_json)


def _as_json() -> str:
    rules = [
        {"name": r.name, "fidelity": r.fidelity, "default": not r.on_request, "summary": r.summary}
        for r in all_rules()
    ]
    return json.dumps({"version": 1, "rules": rules}, indent=2)


def _as_page() -> str:
    from qwright.report.page import render_rules

    return render_rules(
        {
            family: [(rule.name, rule.fidelity, rule.summary + _condition(rule)) for rule in rules]
            for family, _, rules in _families()
        }
    )


def _print_table() -> None:
    grid = table("rule", "class", "what it does")
    for column in grid.columns[:2]:
        column.no_wrap = True
    for rule in all_rules():
        grid.add_row(rule.name, rule.fidelity, rule.summary + _condition(rule))
    console().print(grid)


def _families() -> Iterator[tuple[str, str | None, list[Rule]]]:
    """The title, the description and the rules of each module."""
    for module, rules in itertools.groupby(all_rules(), lambda rule: rule.apply.__module__):
        family = module.rpartition(".")[2].replace("_", " ").capitalize().replace("dq", "DQ")
        yield family, sys.modules[module].__doc__, list(rules)


def _needing(rule: Rule) -> list[str]:
    return [name for name, t in TARGETS.items() if rule.is_needed_by and rule.is_needed_by(t)]


def _condition(rule: Rule) -> str:
    targets = "".join(f" or --target {name}" for name in _needing(rule))
    return f" Needs --allow{targets}." * rule.on_request


_PAGE_HEAD = """\
# Rules

`python -m qwright.cli.rule_list > docs/rules.md` writes this page from the rules themselves.

`optimize` applies every rule below, except those marked `--allow`. `--skip RULE` turns one off.
[verification.md](verification.md) says what each class promises. A rule that finds its pattern but
cannot prove its conditions declines, and the report gives the reason.
"""


def manual_page() -> str:
    lines = [_PAGE_HEAD]
    for family, description, rules in _families():
        lines += [f"## {family}\n", f"{description}\n"]
        lines += ["| rule | class | what it does |", "| --- | --- | --- |"]
        for rule in rules:
            fidelity = rule.fidelity + ", `--allow`" * rule.on_request
            fidelity += "".join(f" or `--target {name}`" for name in _needing(rule))
            lines.append(f"| `{rule.name}` | {fidelity} | {rule.summary} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(manual_page(), end="")
