"""`python -m tests.olive.test_manual` prints the tables that end docs/olive.md."""

import itertools
import json
from pathlib import Path

from qwright.pipeline.recipes.olive import passes, surgeries, unsupported
from qwright.pipeline.recipes.olive.options import Becomes, Holds, OwnWay, Read, Refused
from qwright.pipeline.recipes.olive.paths import INPUT_MODEL
from qwright.pipeline.recipes.olive.systems import TARGET_FOR
from qwright.pipeline.recipes.olive.workflow import WORKFLOW

PAGE = Path(__file__).parents[2] / "docs" / "olive.md"


def spelled(values):
    return ", ".join(value if isinstance(value, str) else json.dumps(value) for value in values)


def unless(values):
    return f" unless {spelled(values)}" if values else ""


def described(treatment):
    match treatment:
        case Becomes(key, values, notes):
            choices = f"; takes {spelled(values)}" if values and len(values) < 10 else ""
            reasons = {how: [v for v in notes if notes[v] == how] for how in notes.values()}
            return f"`{key}`{choices}" + "".join(
                f"; note for {spelled(found)}: {how}" for how, found in reasons.items()
            )
        case Read(how, choices):
            return how + (f"; takes {spelled(choices)}" if choices else "")
        case OwnWay(how, same):
            return f"note{unless(same)}: {how}"
        case Refused(why, honoured):
            return f"**refused**{unless(honoured)}: {why}"
        case Holds(options, _):
            return "may hold " + ", ".join(f"`{(o.aliases or [o.name])[0]}`" for o in options)


def table(options):
    yield "\n| option | default | in qwright |\n| --- | --- | --- |"
    for (default, treatment), group in itertools.groupby(
        options, lambda o: (o.default, o.treatment)
    ):
        names = ", ".join(" or ".join(f"`{n}`" for n in (o.name, *o.aliases)) for o in group)
        shown = "" if default is None else spelled([default])
        yield f"| {names} | {shown} | {described(treatment)} |"


def lines():
    yield "## Tables\n\n### Providers\n\n| provider or option | target |\n| --- | --- |"
    for target, names in itertools.groupby(TARGET_FOR, TARGET_FOR.get):
        yield f"| {', '.join(f'`{name}`' for name in names)} | `{target}` |"
    for title, options in (
        ("The workflow, or its `engine`", WORKFLOW),
        ("`input_model`", INPUT_MODEL),
        ("Every pass", (*passes.EXTERNAL_DATA, *passes.OF_EVERY_PASS)),
    ):
        yield f"\n### {title}"
        yield from table(options)
    for known in passes.PASSES:
        yield f"\n### {', '.join(known.names)}"
        if known.own_way:
            yield f"\nNote: {known.own_way}."
        if known is passes.STATIC_PASS:
            yield "\nIt adds these to the dynamic pass's options. In dynamic mode they get a note."
        if known.names == ["IncDynamicQuantization"]:
            yield "\nIt has the options above, and its `approach` is dynamic by default."
            continue
        own = {id(passes.STATIC_PASS): passes.STATIC, id(passes.DYNAMIC_PASS): passes.INT8}
        if known.options:
            yield from table(own.get(id(known), known.options))
    yield "\n### Surgeons\n\nAny other is refused, such as `RenameInputs`."
    yield "\n| surgeon | step | note |\n| --- | --- | --- |"
    for name, surgeon in surgeries.SURGEONS.items():
        step = " --allow ".join(filter(None, (surgeon.command, surgeon.allow)))
        yield f"| `{name}` | {f'`{step}`' if step else 'none'} | {surgeon.how} |"
    yield "\n### Passes without a counterpart\n\n| passes | refused because |\n| --- | --- |"
    for reason, names in unsupported.PASSES.items():
        yield f"| {', '.join(names.split())} | {reason} |"


def test_the_tables_are_current():
    assert PAGE.read_text().endswith("\n".join(lines()) + "\n"), __doc__


if __name__ == "__main__":
    print(*lines(), sep="\n")
