"""A workflow's own keys, and the order of its passes."""

from pathlib import Path, PureWindowsPath
from typing import Any

from qwright.pipeline.recipes.olive import passes, paths, unsupported
from qwright.pipeline.recipes.olive.findings import Findings, nearest, setting, shown
from qwright.pipeline.recipes.olive.options import (
    Json,
    Option,
    OwnWay,
    Read,
    Refused,
    flattened,
    read,
    unread,
)
from qwright.pipeline.recipes.olive.steps import Call, Workflow
from qwright.pipeline.recipes.olive.systems import providers_of

_TO_TARGET = Read("chooses a [target](#targets)")
_OLIVE_ONLY = """workflow_id workflow_host auto_optimizer_config azureml_client
    azureml_client_config cache_dir cache_config clean_cache clean_evaluation_cache
    enable_shared_cache log_severity_level ort_log_severity_level ort_py_log_severity_level
    log_to_file no_artifacts plot_pareto_frontier verbose"""
WORKFLOW = (
    Option("input_model", Json, None, Read("`model`; its type is `ONNXModel`")),
    Option("output_dir", str, None, Read("`output`: `model.onnx` in it, or itself if a `.onnx`")),
    Option("passes", Json, None, Read("`steps`; of a list of passes, the first")),
    Option("pass_flows", list[list[str]], None, Read("the passes' order, if it is one flow")),
    Option("target", str | Json, None, _TO_TARGET),
    Option("systems", dict[str, Json], None, _TO_TARGET),
    Option("execution_providers", list[str], None, _TO_TARGET),
    Option("host", str | Json, None, Read("a note, unless it is local")),
    *unread("data_configs data_root", passes.ONLY_DATA),
    *unread("evaluator evaluators evaluate_input_model", passes.NO_EVALUATOR),
    *unread("output_name", passes.ONE_OUTPUT),
    *unread(_OLIVE_ONLY, passes.OLIVE_ONLY),
    Option(
        "search_strategy",
        bool | Json,
        None,
        Refused("qwright cannot search by your metrics, so leave this out", [False]),
    ),
    Option("packaging_config", Any, None, OwnWay("qwright writes the model, and no package")),
    Option("$schema", Any, None, Read("ignored, since it is for editors")),
)
_PASSES = {name: known for known in passes.PASSES for name in known.names}


def translate(workflow: Json, folder: Path, *, has_data: bool) -> tuple[Json, list[str]]:
    """A recipe, and notes for its report. `folder` is the one that holds the workflow's file.

    Raises one `InputError` for all that qwright cannot honour. No script is imported or run.
    """
    findings = Findings()
    engine = read(flattened(workflow, "engine"), WORKFLOW, findings).values
    model, base = paths.locate(engine["input_model"], folder, findings)
    shared = Workflow(model, providers_of(engine, findings), has_data, findings)
    saving = []
    for name in _flow(engine, findings):
        place = findings.at(f"pass {shown(name)}")
        if (keys := _take(engine["passes"][name], shared, place)) is not None:
            saving.append((place, keys))
    output = paths.output_in(engine["output_dir"], base, findings)
    # Olive would replace the input unasked. Left without an output, the recipe asks for one.
    is_unasked = engine["output_dir"] is None and model and model.resolve() == output.resolve()
    recipe = {
        "version": 1,
        "model": str(model),
        "output": None if is_unasked else str(output),
        "external-data": _last_saving(saving),
        "steps": shared.steps,
        **shared.compiling,
    }
    return recipe, findings.conclude()


def _flow(engine: Json, findings: Findings) -> list[str]:
    names, flows = list(engine["passes"] or ()), engine["pass_flows"]
    if flows and len(flows) > 1:
        findings.refuse("pass_flows", "a run gives one model, so leave one flow")
    wanted = [name for flow in flows for name in flow] if flows else names
    if not wanted:
        findings.refuse("no passes", "qwright chooses none for you, so add some")
    for name in wanted:
        if name not in names:
            findings.refuse(f"pass_flows {shown(name)}", "'passes' has none of that name")
    for name in names:
        if name not in wanted:
            findings.note(f"pass {shown(name)}", "this is in no flow, and does not run")
    return [name for name in wanted if name in names]


def _take(given: Any, workflow: Workflow, findings: Findings) -> Json | None:
    """Adds the pass's steps, and returns how it would save its model, if it makes one."""
    if isinstance(given, list) and given:
        if len(given) > 1:
            findings.note("its list", "without a search, only the first runs")
        given = given[0]
    options = flattened(given) if isinstance(given, dict) else {}
    kind = options.pop("type", None)
    if (known := _pass_for(kind, options)) is None:
        hint = nearest(kind, _PASSES) if isinstance(kind, str) else ""
        reason = unsupported.reason_for(kind) or f"qwright has no such pass{hint}"
        findings.refuse(setting("type", kind), reason)
        return {}
    if known.own_way is not None:
        findings.note(kind, known.own_way)
    if known.build is None:
        return None
    if workflow.compiling:
        findings.refuse(setting("type", kind), "a compiled model is final, so move this before it")
    saving = {o.name: options.pop(o.name) for o in passes.EXTERNAL_DATA if o.name in options}
    reading = read(options, (*known.options, *passes.OF_EVERY_PASS), findings)
    workflow.steps += known.build(Call(workflow, reading, findings))
    return read(saving, passes.EXTERNAL_DATA, findings).keys


def _pass_for(kind: object, options: Json) -> passes.Pass | None:
    known = next((p for name, p in _PASSES.items() if name.lower() == str(kind).lower()), None)
    if known in passes.BY_QUANT_MODE.values():
        return passes.BY_QUANT_MODE.get(str(options.get("quant_mode")), known)
    return known


def _last_saving(saving: list[tuple[Findings, Json]]) -> Json:
    """Olive saves after every pass, so the last one's options shape the files that a user gets."""
    if not saving:
        return {}
    *earlier, (findings, last) = saving
    for place, keys in earlier:
        if keys.get("enabled") and keys != last:
            place.note("save_as_external_data", "only the last pass's way of saving counts")
    name = last.get("name")
    if name is not None and (name in ("", "..") or PureWindowsPath(name).name != name):
        findings.refuse(setting("external_data_name", name), "give a file's name, without a folder")
    return last
