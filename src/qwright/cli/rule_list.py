"""`qwright rules`."""

import json

from qwright.cli.text import console, table
from qwright.rewrite.rules import all_rules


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
        grid.add_row(rule.name, rule.fidelity, rule.summary + " Needs --allow." * rule.on_request)
    console().print(grid)
