"""Refine a plan by measurement: the least error at the outputs that the target's budget buys."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from qwright.graph.operators import attribute, required
from qwright.kernels.params import QuantParams
from qwright.quantization.candidates import Candidate, candidates
from qwright.quantization.layers import Layer
from qwright.quantization.observe import observe
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.samples import Samples
from qwright.quantization.sensitivity import output_noise
from qwright.quantization.settings import PROBE_SAMPLES, Settings
from qwright.quantization.sites import (
    Site,
    can_be_equalized,
    clamped_output,
    image_sites,
    product_sites,
)
from qwright.report import progress
from qwright.targets import Scheme

SLACK = 0.10  # what accuracy may cost, as a share of the time that the layers take all in int8
_LEAST_GAIN = 0.002  # of all the noise. A step that removes less is not worth any time.
_SENSITIVE = "its quantized input or output would cost too much accuracy, so it computes in float"
_UNOBSERVED = "its input could not be observed, so it computes in float"


@dataclass(frozen=True)
class _Offer:
    candidate: Candidate | None  # None leaves a tensor between convolutions in float
    noise: float  # at the model's outputs
    cost: float  # beyond the plainest int8 form, in float multiply-adds


def calibrate(
    plan: Plan, model: ir.Model, settings: Settings, samples: Samples, scratch: Path
) -> Plan:
    choices = {choice.layer: choice for choice in plan.choices}
    layers = [
        choice.layer
        for choice in plan.converted()
        if choice.scheme in (Scheme.DYNAMIC_INT8, Scheme.STATIC_INT8)
        and choice.layer.node.graph is model.graph
        and not attribute(choice.layer.node, "transA")
    ]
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
        if site.fitted.rows
    }
    probes = {site: _best(options, Scheme.STATIC_INT8) for site, options in found.items()}
    feeds = samples.judges()[: PROBE_SAMPLES[settings.effort]]
    noise = output_noise(model, probes, feeds, settings.target, scratch)
    work = _work(sites, convolutions)
    offers = {
        site: _offers(
            site,
            options,
            None if noise is None else noise[site] / (probes[site].input_error or 1),
            work,
            settings,
        )
        for site, options in found.items()
    }
    share = settings.target.costs["MatMul", Scheme.DYNAMIC_INT8]
    # Smoothing is always within reach, though beside a tiny layer it costs more than its share.
    smoothing = sum(max(o.cost for o in own if not _is_float(o)) for own in offers.values())
    chosen = _within_budget(offers, max(SLACK * share * sum(work.values()), smoothing))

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
            )
    images = {site.value: chosen.get(site) for site in sites if site.is_image}
    unobserved = {site.value for site in sites if site not in found}
    outputs = _settle_convolutions(model.graph, convolutions, images, unobserved, choices)
    return replace(plan, choices=list(choices.values()), outputs=outputs)


def _is_float(offer: _Offer) -> bool:
    return offer.candidate is None or offer.candidate.scheme is Scheme.INT8_WEIGHT


def _may_smooth(site: Site, uses: Counter[ir.Value]) -> bool:
    """Smoothing changes the weights, so a shared one could no longer be stored once."""
    private = all(uses[layer.stored] == 1 for layer in site.readers)
    return private and (not site.is_image or can_be_equalized(site))


def _best(options: Sequence[Candidate], scheme: Scheme) -> Candidate:
    return min((c for c in options if c.scheme is scheme), key=lambda candidate: candidate.error)


def _work(sites: Sequence[Site], convolutions: Sequence[Layer]) -> dict[ir.Node, float]:
    """Each layer's multiply-adds for one sample."""
    rows = {
        site.value: site.fitted.rows / (site.fitted.samples or 1) for site in sites if site.is_image
    }
    work = {layer.node: rows[clamped_output(layer.node)] * layer.size for layer in convolutions}
    for site in sites:
        for layer in () if site.is_image else site.readers:
            work[layer.node] = site.fitted.rows / (site.fitted.samples or 1) * layer.size
    return work


def _offers(
    site: Site,
    options: Sequence[Candidate],
    sensitivity: float | None,
    work: Mapping[ir.Node, float],
    settings: Settings,
) -> list[_Offer]:
    """`sensitivity` turns an error at the site into noise at the outputs."""
    target, fitted = settings.target, site.fitted
    if sensitivity is None:  # unmeasured: take every tensor's plainest form to do equal harm
        sensitivity = 1 / (max(option.error for option in options) or 1)
    elements = fitted.rows / fitted.samples * len(fitted.low)
    nodes = [layer.node for layer in site.readers] + [site.writer] * (site.writer is not None)
    slower = 1 - target.costs["MatMul", Scheme.DYNAMIC_INT8]
    in_float = slower * sum(work.get(node, 0) for node in nodes if node)
    if site.is_image:
        best = _best(options, Scheme.STATIC_INT8)
        offers = [_Offer(best, sensitivity * best.input_error, 0)]
        return [*offers, _Offer(None, 0, in_float + elements * target.element_costs.leave_codes)]
    extra = {
        Scheme.STATIC_INT8: -elements * target.element_costs.find_range,
        Scheme.INT8_WEIGHT: in_float + 2 * elements * target.element_costs.scale,
    }
    barred = (
        Scheme.DYNAMIC_INT8
        if settings.is_static_only
        else Scheme.STATIC_INT8
        if settings.ranges
        else None
    )
    return [
        _Offer(
            option,
            sensitivity * option.error,
            extra.get(option.scheme, 0)
            + elements * target.element_costs.scale * (option.smoothing is not None),
        )
        for option in options
        if option.scheme is not barred
    ]


def _within_budget(
    offers: Mapping[Site, list[_Offer]], budget: float
) -> dict[Site, Candidate | None]:
    """From the cheapest offers, keep taking the step that removes the most noise for its cost."""
    taken = {site: min(own, key=lambda o: (o.cost, o.noise)) for site, own in offers.items()}
    spent = sum(offer.cost for offer in taken.values())
    while True:
        worthwhile = _LEAST_GAIN * sum(offer.noise for offer in taken.values())
        steps = [
            (gain / (offer.cost - taken[site].cost or 1), index, site, offer)
            for index, (site, own) in enumerate(offers.items())
            for offer in own
            if (gain := taken[site].noise - offer.noise) > worthwhile
            and spent + offer.cost - taken[site].cost <= budget
        ]
        if not steps:
            return {site: offer.candidate for site, offer in taken.items()}
        *_, site, offer = max(steps, key=lambda step: step[:2])
        spent, taken[site] = spent + offer.cost - taken[site].cost, offer


def _settle_convolutions(
    graph: ir.Graph,
    convolutions: Sequence[Layer],
    images: Mapping[ir.Value, Candidate | None],
    unobserved: set[ir.Value],
    choices: dict[Layer, Choice],
) -> dict[ir.Node, QuantParams]:
    """Update the convolutions' choices. Returns the grid of each node whose output is quantized."""
    in_float = {value for value, candidate in images.items() if candidate is None}
    integer = []
    for layer in convolutions:
        ends = {required(layer.node), clamped_output(layer.node)}
        why = _UNOBSERVED if ends & unobserved else _SENSITIVE if ends & in_float else None
        if why:
            choices[layer] = replace(choices[layer], scheme=Scheme.INT8_WEIGHT, why_float=why)
        else:
            integer.append(layer)
    by_node = {layer.node: layer for layer in convolutions}
    grids: dict[ir.Value, QuantParams] = {}
    sites = image_sites(graph, integer, in_float)
    # A factor is folded into both its convolutions, even where one of them computes in float.
    for value, candidate in images.items():
        if candidate is not None and candidate.grid is not None:
            grids[value] = candidate.grid
        if candidate is not None and candidate.smoothing is not None:
            writer = next(layer for layer in convolutions if clamped_output(layer.node) is value)
            reader = by_node[value.consumers()[0]]
            choices[writer] = replace(choices[writer], output_smoothing=candidate.smoothing)
            choices[reader] = replace(choices[reader], smoothing=candidate.smoothing)
    writers = {site.writer: site.value for site in sites if site.writer is not None}
    for node in graph:
        if node in writers and node.op_type == "MaxPool":  # it then runs on the codes as they are
            grids[writers[node]] = grids[required(node)]
    for layer in integer:
        choices[layer] = replace(choices[layer], grid=grids[required(layer.node)])
    return {value.producer() or node: grids[value] for node, value in writers.items()}
