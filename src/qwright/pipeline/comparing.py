"""`compare`: size, error and latency of two models, side by side."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qwright.graph.hub import names_folder
from qwright.graph.load import ModelLike
from qwright.graph.randomness import random_values
from qwright.graph.walk import required_inputs
from qwright.pipeline.arguments import data_options, latency_sizes
from qwright.pipeline.deploying import Deployment
from qwright.pipeline.folders.verbs import compare_folders
from qwright.pipeline.job import SILENCED_NOTE, Job, start
from qwright.pipeline.timing import time_both
from qwright.pipeline.workload import set_sizes, workload_of
from qwright.report import InputError, Report, Status, listed, progress
from qwright.runtime.backends import BACKENDS, Backend, BackendSession
from qwright.runtime.data import DataLike, DataOptions, describe, fixed_size
from qwright.runtime.decoder import Decoder
from qwright.runtime.emulation import TRUE_HALVES_NOTE, narrows, rounding_twin
from qwright.runtime.session import Feed, RunError, Session
from qwright.runtime.taps import scratch_session
from qwright.targets import target_named
from qwright.verification.judge import Measurement
from qwright.verification.on_backend import fallback_warnings, measure_on, took_nothing
from qwright.verification.reference import Reference
from qwright.verification.speed import (
    Run,
    runner,
)


def compare(
    a: ModelLike,
    b: ModelLike,
    *,
    data: DataLike | None = None,
    tokenizer: str | None = None,
    preprocessor: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    target: str = "cpu",
    verify_on: str = "cpu",
    layers: bool = False,
    task: str | None = None,
    text_field: str | Iterable[str] = (),
    state: Mapping[str, str] | None = None,
    latency_at: Mapping[str, int] | None = None,
) -> Report:
    """Measure `b` against `a`, both run as users run them: with the runtime's optimizer on.

    With `verify_on="target"`, `b` runs on the target's own back end, and `a` still on the CPU.
    `layers` adds each layer's error, which is always measured on the CPU.
    """
    backend = Deployment.of(target_named(target), verify_on).backend
    options = data_options(tokenizer, preprocessor, mean, std, text_field, state)
    sizes = latency_sizes(latency_at)
    one = functools.partial(
        _compare_files, options=options, target=target, backend=backend, layers=layers, task=task
    )
    if names_folder(a) or names_folder(b):
        return compare_folders(a, b, one, data, options, task, sizes, as_whole=backend is None)
    return one(a, b, data=data, latency_at=sizes)


def _compare_files(
    a: ModelLike,
    b: ModelLike,
    *,
    data: DataLike | None,
    latency_at: Mapping[str, int],
    options: DataOptions,
    target: str,
    backend: Backend | None,
    layers: bool,
    task: str | None,
) -> Report:
    with start(a, None, None, task=task) as first, start(b, None, None) as second:
        _require_common_interface(first.model, second.model)
        _adopt_fixed_sizes(first.model, second.model)
        first.data = first.read(data, options)
        first.data = first.in_steps(first.data) if backend else first.data
        set_sizes(first, latency_at, is_timed=backend is None, fixed_by="the second model")
        reference = first.reference(optimized=True, inputs_for=first.model)
        _leave_out_what_differs(first, second)
        report = Report(
            "compare",
            backend.name if backend else None,
            first.summary(),
            second.summary(),
            reference.record_of(Measurement(), Status.MEASURED),
            notes=first.data.notes if first.data else [],
        )
        if backend is not None:
            _compare_on(backend, reference, second, report)
        else:
            if target in BACKENDS:
                report.warnings.append(
                    f"Both ran on the CPU. For {target}, add --verify-on target."
                )
            _compare_here(first, second, reference, report)
        if layers:
            first.add_layers(report, second.source.skeleton)
        return report


def _compare_here(first: Job, second: Job, reference: Reference, report: Report) -> None:
    if not reference.feeds:
        return
    progress("Running the second model")
    try:
        measured = _measure(first, second, report)
    except RunError as error:
        report.verification.unchecked.append(f"The second model does not run here: {error}.")
        return
    report.verification = reference.record_of(measured, Status.MEASURED)
    loaders = [functools.partial(_loaded, job) for job in (first, second)]
    reference = first.step_by_step.reference(optimized=True)
    decoders = [reference.decoder, Decoder.of(second.model)] if reference.causal else []
    if (workload := workload_of(first, reference)) is not None:
        time_both(report, workload, loaders, decoders, seconds=3)


def _loaded(job: Job) -> tuple[Run, Callable[[Feed], Feed]]:
    return runner(job.original), functools.partial(_retyped, model=job.model)


def _compare_on(backend: Backend, reference: Reference, second: Job, report: Report) -> None:
    progress(f"Compiling for {backend.description}")
    try:
        session = BackendSession(second.original, backend)
        placement = session.placement()
        if fault := took_nothing(placement):
            report.verification.unchecked.append(f"In the second model, {fault}.")
        else:
            _, report.verification, notes = measure_on(
                backend, lambda feed: session.run(_retyped(feed, second.model)), reference
            )
            report.notes = notes + report.notes
            report.warnings += fallback_warnings(placement)
        report.verification.backend = placement
    except RunError as error:
        report.verification.unchecked.append(
            f"The second model does not run on {backend.description}: {error}."
        )


def _measure(first: Job, second: Job, report: Report) -> Measurement:
    reference = first.reference(optimized=True)
    model = reference.judge.runnable(second.source.skeleton)
    report.notes += [SILENCED_NOTE] * reference.judge.silences_noise
    if narrows(first.source.skeleton, model):
        session = scratch_session(rounding_twin(model), second.scratch)
        report.notes += [TRUE_HALVES_NOTE] * bool(reference.names)
    elif not reference.judge.runs_as_is:
        session = scratch_session(model, second.scratch)
    else:
        session = Session(second.original, optimized=True)
    return reference.measure(lambda feed: session.run(_retyped(feed, second.model)))


def _require_common_interface(a: ir.Model, b: ir.Model) -> None:
    wanted, offered = ({value.name for value in required_inputs(model)} for model in (b, a))
    shared = {value.name for value in a.graph.outputs} & {value.name for value in b.graph.outputs}
    if wanted - offered or not shared:
        kind = "inputs" if wanted - offered else "outputs"
        first, second = (listed(map(describe, getattr(model.graph, kind))) for model in (a, b))
        raise InputError(
            f"The models' {kind} differ: the first has {first}, and the second {second}."
            " Compare two versions of one model."
        )


def _adopt_fixed_sizes(a: ir.Model, b: ir.Model) -> None:
    """Samples must suit both models, and the second may fix what the first leaves open."""
    shapes = {value.name: value.shape for value in b.graph.inputs}
    for value in a.graph.inputs:
        own, other = value.shape, shapes.get(value.name)
        if own is not None and other is not None and len(own) == len(other):
            pairs = zip(own, other, strict=True)
            value.shape = ir.Shape([fixed_size(x) or fixed_size(y) or x for x, y in pairs])


def _leave_out_what_differs(first: Job, second: Job) -> None:
    reference = first.reference(optimized=True)
    chance = random_values(second.model, with_noise=not reference.judge.silences_noise)
    others = {value.name: value for value in second.model.graph.outputs}
    for name in list(reference.names):
        if name not in others or others[name] in chance:
            fault = "random in" if name in others else "missing from"
            reference.leave_out(name, f"'{name}' is {fault} the second model.")


def _retyped(feed: Feed, model: ir.Model) -> Feed:
    """The feed in the types that this model takes, such as float16 in place of float32."""
    inputs = {value.name: value.type for value in model.graph.inputs}
    return {
        name: np.asarray(given, wanted.dtype.numpy())
        if isinstance(wanted, ir.TensorType)
        else given
        for name, given in feed.items()
        if (wanted := inputs.get(name)) is not None
    }
