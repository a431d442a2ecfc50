"""Measure what quantizing each tensor alone does to the model's outputs."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, Q, required
from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import FLOAT32
from qwright.quantization.candidates import Candidate
from qwright.quantization.samples import Samples
from qwright.quantization.search.twin import Twin
from qwright.quantization.sites import Site
from qwright.quantization.workers import farm
from qwright.report import progress
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import add_quantizer
from qwright.runtime.portable import Portable
from qwright.targets import Target
from qwright.verification.judge import Comparison

_SELECTOR = "qwright:quantized_tensor"
_SITES_PER_JOB = 16


def output_loss(
    model: ir.Model,
    probes: Mapping[Site, Candidate],
    samples: Samples,
    target: Target,
    scratch: Path,
) -> dict[Site, float]:
    """Return the task's loss with each site quantized alone. Empty if no output can show it.

    One model holds every site's quantizer behind an If, so the runtime loads it only once.
    """
    if not (samples.judge.names and samples.feeds and probes):
        return {}
    switchable, count = (
        Portable(samples.judge.runnable(_switchable(model, probes, target)), scratch),
        len(probes),
    )
    jobs = (range(i, min(i + _SITES_PER_JOB, count)) for i in range(0, count, _SITES_PER_JOB))
    losses: list[float] = []
    for found in farm(_probe, jobs, switchable, samples):
        losses += found
        progress(f"Measuring the sensitivity of tensor {len(losses):,} of {count:,}")
    switchable.close()
    return dict(zip(probes, losses, strict=True)) if any(losses) else {}


def _probe(model: Portable, samples: Samples, sites: range) -> list[float]:
    judge, comparisons = samples.judge, {site: list[Comparison]() for site in sites}
    for feed in samples.feeds:
        expected, _ = model.run({**feed, _SELECTOR: np.array(-1)})
        for site, own in comparisons.items():
            found, _ = model.run({**feed, _SELECTOR: np.array(site)})
            own.append(judge.compare_for_loss(feed, expected, found))
    return [judge.measurement(own).loss() for own in comparisons.values()]


def _switchable(model: ir.Model, probes: Mapping[Site, Candidate], target: Target) -> Skeleton:
    twin = Twin.copy_of(model)
    copy = twin.model
    selector = ir.val(_SELECTOR, ir.DataType.INT64, ())
    copy.graph.inputs.append(selector)
    edit = Editor(copy, target)
    switches: list[tuple[Site, Candidate, ir.Node]] = []
    for index, (site, candidate) in enumerate(probes.items()):
        value = twin[site.value]
        uses = [(twin[layer.node], 0) for layer in site.readers]
        if site.writer is not None or site.is_shared:
            uses = list(value.uses())
        for graph in dict.fromkeys(node.graph for node, _ in uses):
            local = [(node, place) for node, place in uses if node.graph is graph]
            first = min((node for node, _ in local), key=edit.position)
            chosen = edit.op(
                first, "Equal", selector, edit.constant(first, np.int64(index), "index")
            )
            on, off = (
                _branch(value, f"{_SELECTOR}:{len(switches)}:{state}") for state in ("on", "off")
            )
            gated = edit.op(first, "If", chosen, then_branch=on, else_branch=off)
            for node, place in local:
                edit.set_input(node, place, gated)
            switches.append((site, candidate, on[0]))
    edit = Editor(copy, target)  # which knows the new branches
    for site, candidate, last in switches:
        edit.set_input(last, 0, _round_trip(site, candidate, last, edit))
    return Skeleton.of(copy)


def _branch(value: ir.Value, name: str) -> ir.Graph:
    node = ir.node("Identity", [value], outputs=[ir.Value(name=name)])
    return ir.Graph([], node.outputs, nodes=[node], name=name)


def _round_trip(site: Site, candidate: Candidate, last: ir.Node, edit: Editor) -> ir.Value:
    assert candidate.grid is not None
    value, weight = required(last), site.readers[0].weight if site.readers else None
    factors = np.ones(1, FLOAT32) if candidate.smoothing is None else candidate.smoothing
    if site.is_image and site.readers:
        factors = factors.reshape(-1, *[1] * len(site.readers[0].kernel))
    divisor = edit.constant(last, factors, "factors")
    value = edit.op(last, "Div", edit.op(last, "Cast", value, to=ir.DataType.FLOAT), divisor)
    for operator in (Q, DQ):
        value = add_quantizer(last, operator, value, candidate.grid, edit)
    value = edit.op(last, "Mul", value, divisor)
    return edit.op(last, "Cast", value, to=site.dtype if weight is None else weight.dtype)
