"""The steps' reports as one, and a report in the cache."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pydantic

from qwright.report import Change, Decline, Fidelity, Report
from qwright.report.problems import check_warnings
from qwright.report.wording import UNSETTLED


def dump_report(report: Report) -> dict[str, Any]:
    """Unlike `to_dict`, this keeps infinities. No recipe shows the shapes, which are many."""
    return dataclasses.asdict(dataclasses.replace(report, shapes=None))


def load_report(fields: dict[str, Any]) -> Report:
    return pydantic.TypeAdapter(Report).validate_python(fields)


def merge_into(whole: Report, parts: Sequence[Report]) -> None:
    counts: Counter[tuple[str, Fidelity]] = Counter()
    declined: dict[tuple[str, str], dict[str, None]] = {}
    for part in parts:
        for change in part.changes:
            counts[change.rule, change.fidelity] += change.count
        for decline in part.declined:
            nodes = declined.setdefault((decline.rule, decline.reason), {})
            nodes |= dict.fromkeys(decline.nodes)
    whole.changes = [Change(*kind, count) for kind, count in counts.most_common()]
    whole.declined = [Decline(*kind, list(nodes)) for kind, nodes in declined.items()]
    whole.interface = [change for part in parts for change in part.interface]
    whole.search = next((part.search for part in reversed(parts) if part.search), None)
    quantized = [part for part in parts if part.command == "quantize"]
    whole.weights_left_float = quantized[-1].weights_left_float if quantized else []
    # A later step may mend what an earlier one's check found, so only the whole is checked.
    stale = {x for part in parts for x in check_warnings(part.check, part.target)}
    warnings = (x for part in (*parts, whole) for x in part.warnings if x not in stale)
    whole.warnings = list(dict.fromkeys(warnings))
    earlier = [x for part in parts for x in part.notes if UNSETTLED not in x]  # of other figures
    whole.notes = list(dict.fromkeys([*earlier, *whole.notes]))
