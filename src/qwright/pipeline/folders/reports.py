"""The reports on a folder's graphs as one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from qwright.pipeline.recipes.reports import merge_into
from qwright.pipeline.summary import total_of
from qwright.report import Fidelity, Report, Status, Verification


def whole_report(
    parts: Mapping[str, Report],
    names: Mapping[str, tuple[str, str | None]],
    verification: Verification | None = None,
) -> Report:
    """`names` has each part's path within the folder, before and after."""
    named = [
        replace(
            part,
            before=replace(part.before, path=names[file][0]),
            after=replace(part.after, path=names[file][1]),
        )
        for file, part in parts.items()
    ]
    first = next((part for part in named if part.command), named[0])
    if len(named) == 1 and verification is None:
        before, after = (replace(side, path=None) for side in (first.before, first.after))
        return replace(first, before=before, after=after, notes=[*first.notes], parts=named)
    whole = Report(
        first.command,
        first.target,
        total_of([part.before for part in named]),
        total_of([part.after for part in named]),
        verification or _together(parts),
        parts=[replace(part, command=first.command, target=first.target) for part in named],
    )
    merge_into(whole, named)
    whole.search = None
    whole.weights_left_float = sorted(
        (weight for part in named for weight in part.weights_left_float), key=lambda x: -x.bytes
    )
    whole.warnings = _remarks({file: part.warnings for file, part in parts.items()})
    whole.notes = _remarks({file: part.notes for file, part in parts.items()})
    return whole


def _remarks(by_file: Mapping[str, Sequence[str]]) -> list[str]:
    """Name the file, unless a remark holds for several."""
    counts = Counter(text for own in by_file.values() for text in set(own))
    each = (x if counts[x] > 1 else f"{file}: {x}" for file, own in by_file.items() for x in own)
    return list(dict.fromkeys(each))


def _together(parts: Mapping[str, Report]) -> Verification:
    """Return the weakest status, with every part's outputs under its file's name."""
    records = {file: part.verification for file, part in parts.items() if part.command}
    statuses = {record.status for record in records.values()}
    status = max(statuses, key=list(Status).index, default=Status.VERIFIED)
    if status is Status.UNCHECKED and len(statuses) > 1:
        status = Status.PARTIAL
    promises = [record.promise for record in records.values() if record.promise]
    inputs = {record.inputs for record in records.values()}
    return Verification(
        status,
        max(promises, key=list(Fidelity).index, default=None),
        next((kind for kind in ("generated", "data") if kind in inputs), None),
        min((record.samples for record in records.values() if record.samples), default=0),
        [
            replace(x, name=f"{file}: {x.name}")
            for file, own in records.items()
            for x in own.outputs
        ],
        _remarks({file: record.unchecked for file, record in records.items()}),
        next((f"in {file}, {own.failure}" for file, own in records.items() if own.failure), None),
    )
