"""Refine a plan by what a study shows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import required
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.quantization.candidates import Candidate
from qwright.quantization.int8.study import Study
from qwright.quantization.layers import Layer
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.sites import Site, clamped_output, image_sites
from qwright.quantization.statistics import Moments
from qwright.targets import Scheme

_SENSITIVE = "its quantized input or output would cost too much accuracy, so it computes in float"
_UNOBSERVED = "its input could not be observed, so it computes in float"


@dataclass(frozen=True)
class Images:
    """The tensors between convolutions. One without a grid stays in float."""

    graph: ir.Graph
    sites: list[Site]
    grids: dict[ir.Value, QuantParams]

    def outputs(self, plan: Plan, raised: Collection[Layer] = ()) -> dict[ir.Node, QuantParams]:
        """The grid of each node whose output is quantized.

        A sum that raised layers read is not quantized for the sake of the next sum alone.
        """
        integer = {c.layer.node: c.layer for c in plan.converted() if c.layer.kernel and c.grid}
        in_float = {
            site.value
            for site in self.sites
            if site.value not in self.grids
            or (any(x in raised for x in site.readers) and integer.keys().isdisjoint(around(site)))
        }
        sites = image_sites(self.graph, list(integer.values()), in_float)
        written = (site.value for site in sites if site.writer is not None)
        return {node: self.grids[value] for value in written if (node := value.producer())}


def around(site: Site) -> list[ir.Node]:
    """The convolutions that read or write an image."""
    writers = [site.writer] if site.writer and site.writer.op_type == "Conv" else []
    return list(dict.fromkeys([*writers, *(layer.node for layer in site.readers)]))


def calibrate(plan: Plan, study: Study, graph: ir.Graph) -> tuple[Plan, Images]:
    chosen = study.budget.choose(study.found, study.sensitivity)
    choices = {c.layer: replace(c, moments=study.moments.get(c.layer)) for c in plan.choices}
    for site in study.products:
        if (candidate := chosen.get(site)) is not None:
            choices |= {x: treated(choices[x], site, candidate, study) for x in site.readers}
    images = Images(graph, study.images, _settle_convolutions(study, chosen, choices))
    plan = plan.with_choices(choices.values())
    return replace(plan, outputs=images.outputs(plan)), images


def treated(choice: Choice, site: Site, candidate: Candidate, study: Study) -> Choice:
    """A product whose input is quantized in this way."""
    return replace(
        choice,
        scheme=candidate.scheme,
        smoothing=candidate.smoothing,
        grid=candidate.grid,
        why_float=_SENSITIVE if candidate.scheme is Scheme.INT8_WEIGHT else None,
        shift=None if study.may_smooth(site) else _shift(site, candidate, choice.moments),
    )


def _shift(site: Site, candidate: Candidate, moments: Moments | None) -> Array | None:
    """Where a shared weight rules out smoothing, a loud but steady channel can still be centred."""
    if candidate.scheme is not Scheme.DYNAMIC_INT8 or moments is None:
        return None
    mean: Array = moments.sums()[0] / moments.rows
    loudest = max(site.fitted.high.max(), -site.fitted.low.min())
    return mean if np.abs(mean).max() > loudest / 4 else None


def _settle_convolutions(
    study: Study, chosen: Mapping[Site, Candidate | None], choices: dict[Layer, Choice]
) -> dict[ir.Value, QuantParams]:
    """Update the convolutions' choices. Returns the grid of each image that is quantized."""
    by_node = {layer.node: layer for layer in study.convolutions}
    grids: dict[ir.Value, QuantParams] = {}
    for site in study.images:
        candidate = chosen.get(site.decider)
        if candidate is not None and candidate.grid is not None:
            grids[site.value] = candidate.grid
        if site is site.decider and candidate and candidate.smoothing is not None and site.writer:
            writer = by_node[site.writer]
            choices[writer] = replace(choices[writer], output_smoothing=candidate.smoothing)
            for reader in site.readers:
                choices[reader] = replace(choices[reader], smoothing=candidate.smoothing)
    unobserved = {site.value for site in study.images if not site.fitted.rows}
    for layer in study.convolutions:
        ends = {required(layer.node), clamped_output(layer.node)}
        if ends <= grids.keys():
            choices[layer] = replace(choices[layer], grid=grids[required(layer.node)])
        else:
            why = _UNOBSERVED if ends & unobserved else _SENSITIVE
            choices[layer] = replace(choices[layer], scheme=Scheme.INT8_WEIGHT, why_float=why)
    return grids
