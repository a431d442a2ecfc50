"""The list of rules, for `qwright rules` and for the manual."""

import itertools
import json
import sys

from qwright.cli.text import console, table
from qwright.rewrite.rule import Rule
from qwright.rewrite.rules import all_rules
from qwright.targets import TARGETS


def print_rules(*, as_json: bool) -> None:
    if as_json:
        rules = [
            {
                "name": r.name,
                "fidelity": r.fidelity,
                "default": not r.on_request,
                "summary": r.summary,
            }
            for r in all_rules()
        ]
        print(json.dumps({"version": 1, "rules": rules}, indent=2))
        return
    grid = table("rule", "class", "what it does")
    for column in grid.columns[:2]:
        column.no_wrap = True
    for rule in all_rules():
        grid.add_row(rule.name, rule.fidelity, rule.summary + _condition(rule))
    console().print(grid)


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
    for module, rules in itertools.groupby(all_rules(), lambda rule: rule.apply.__module__):
        family = module.rpartition(".")[2].replace("_", " ").capitalize().replace("dq", "DQ")
        lines += [f"## {family}\n", f"{sys.modules[module].__doc__}\n"]
        lines += ["| rule | class | what it does |", "| --- | --- | --- |"]
        for rule in rules:
            fidelity = rule.fidelity + ", `--allow`" * rule.on_request
            fidelity += "".join(f" or `--target {name}`" for name in _needing(rule))
            lines.append(f"| `{rule.name}` | {fidelity} | {rule.summary} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(manual_page(), end="")
