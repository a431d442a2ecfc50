"""Refine a plan by measurement: observe, predict, measure, and choose."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import required
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.quantization.budget import Budget
from qwright.quantization.candidates import Candidate, candidates
from qwright.quantization.layers import Layer
from qwright.quantization.observe import observe
from qwright.quantization.plan import Choice, Plan, observable_layers
from qwright.quantization.samples import Samples
from qwright.quantization.sensitivity import output_noise
from qwright.quantization.settings import PROBING, Settings
from qwright.quantization.sites import (
    Site,
    can_be_equalized,
    clamped_output,
    image_sites,
    product_sites,
)
from qwright.quantization.statistics import Moments
from qwright.report import progress
from qwright.targets import Scheme

_SENSITIVE = "its quantized input or output would cost too much accuracy, so it computes in float"
_UNOBSERVED = "its input could not be observed, so it computes in float"


def calibrate(
    plan: Plan, model: ir.Model, settings: Settings, samples: Samples, scratch: Path
) -> Plan:
    choices = {choice.layer: choice for choice in plan.choices}
    integer = (Scheme.DYNAMIC_INT8, Scheme.STATIC_INT8)
    layers = observable_layers(model, [c.layer for c in plan.converted() if c.scheme in integer])
    convolutions = [layer for layer in layers if layer.node.op_type == "Conv"]
    products = [layer for layer in layers if layer.node.op_type != "Conv"]
    sites = image_sites(model.graph, convolutions) + product_sites(products)
    if not sites:
        return plan
    dense = [layer for layer in layers if not layer.is_grouped and settings.effort != "low"]
    moments = observe(model, sites, dense, samples, scratch)

    progress("Choosing ranges")
    uses = Counter(choice.layer.stored for choice in plan.choices)
    found = {
        site: candidates(site, settings, may_smooth=_may_smooth(site, uses))
        for site in sites
        if site.fitted.rows and site.pooled_from is None
    }
    probes = {site: _best(options, Scheme.STATIC_INT8) for site, options in found.items()}
    budget = Budget(sites, convolutions, settings)
    most, affordable = PROBING[settings.effort]
    each = len(probes) * budget.multiply_adds / len(samples.everything)
    feeds = samples.spread(min(most, max(1, int(affordable / (each or 1)))))
    measured = output_noise(model, probes, feeds, settings.target, scratch)
    sensitivity = {
        site: noise / (probes[site].input_error or 1) for site, noise in measured.items()
    }
    chosen = budget.choose(found, sensitivity)

    for layer, sums in moments.items():
        choices[layer] = replace(choices[layer], moments=sums)
    for site, candidate in chosen.items():
        for layer in site.readers if candidate and not site.is_image else ():
            assert candidate is not None
            why = _SENSITIVE if candidate.scheme is Scheme.INT8_WEIGHT else None
            choices[layer] = replace(
                choices[layer],
                scheme=candidate.scheme,
                smoothing=candidate.smoothing,
                grid=candidate.grid,
                why_float=why,
                shift=None
                if _may_smooth(site, uses)
                else _shift(site, candidate, moments.get(layer)),
            )
    images = [site for site in sites if site.is_image]
    outputs = _settle_convolutions(model.graph, convolutions, images, chosen, choices)
    return replace(plan, choices=list(choices.values()), outputs=outputs)


def _may_smooth(site: Site, uses: Counter[ir.Value]) -> bool:
    """Smoothing changes the weights, so a shared one could no longer be stored once."""
    private = all(uses[layer.stored] == 1 for layer in site.readers)
    return private and (not site.is_image or can_be_equalized(site))


def _shift(site: Site, candidate: Candidate, moments: Moments | None) -> Array | None:
    """Where a shared weight rules out smoothing, a loud but steady channel can still be centred."""
    if candidate.scheme is not Scheme.DYNAMIC_INT8 or moments is None:
        return None
    mean: Array = moments.sums()[0] / moments.rows
    loudest = max(site.fitted.high.max(), -site.fitted.low.min())
    return mean if np.abs(mean).max() > loudest / 4 else None


def _best(options: Sequence[Candidate], scheme: Scheme) -> Candidate:
    return min((c for c in options if c.scheme is scheme), key=lambda candidate: candidate.error)


def _settle_convolutions(
    graph: ir.Graph,
    convolutions: Sequence[Layer],
    sites: Sequence[Site],
    chosen: Mapping[Site, Candidate | None],
    choices: dict[Layer, Choice],
) -> dict[ir.Node, QuantParams]:
    """Update the convolutions' choices. Returns the grid of each node whose output is quantized."""
    by_node = {layer.node: layer for layer in convolutions}
    grids: dict[ir.Value, QuantParams] = {}
    for site in sites:
        decider = site
        while decider.pooled_from is not None:
            decider = decider.pooled_from
        candidate = chosen.get(decider)
        if candidate is not None and candidate.grid is not None:
            grids[site.value] = candidate.grid
        if site is decider and candidate and candidate.smoothing is not None and site.writer:
            writer = by_node[site.writer]
            choices[writer] = replace(choices[writer], output_smoothing=candidate.smoothing)
            for reader in site.readers:
                choices[reader] = replace(choices[reader], smoothing=candidate.smoothing)
    in_float = {site.value for site in sites} - grids.keys()
    unobserved = {site.value for site in sites if not site.fitted.rows}
    integer = []
    for layer in convolutions:
        ends = {required(layer.node), clamped_output(layer.node)}
        if ends & in_float:
            why = _UNOBSERVED if ends & unobserved else _SENSITIVE
            choices[layer] = replace(choices[layer], scheme=Scheme.INT8_WEIGHT, why_float=why)
        else:
            choices[layer] = replace(choices[layer], grid=grids[required(layer.node)])
            integer.append(layer)
    written = (site for site in image_sites(graph, integer, in_float) if site.writer is not None)
    return {node: grids[site.value] for site in written if (node := site.value.producer())}
