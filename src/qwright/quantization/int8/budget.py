"""Spend a little time on the target where it removes the most error from the model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.operators import required
from qwright.quantization.candidates import Candidate
from qwright.quantization.layers import Layer
from qwright.quantization.settings import Settings
from qwright.quantization.sites import Site, clamped_output
from qwright.targets import Scheme

SLACK = 0.06  # what accuracy may cost, as a share of the time that the layers take all in int8
_LEAST_GAIN = 0.002  # of all the noise. A step that removes less is not worth any time.


@dataclass(frozen=True)
class _Offer:
    candidate: Candidate | None  # None leaves a tensor between convolutions in float
    noise: float  # at the model's outputs
    cost: float  # beyond the plainest int8 form, in float multiply-adds


class Budget:
    """Costs are in float multiply-adds, over all the samples that were fitted to."""

    def __init__(
        self, sites: Sequence[Site], convolutions: Sequence[Layer], settings: Settings
    ) -> None:
        self._settings, self._passes = settings, settings.target.element_costs
        self._int8_share = settings.target.costs["MatMul", Scheme.DYNAMIC_INT8]
        images = {site.value: site for site in sites if site.is_image}
        self._work: dict[ir.Node, int] = {}
        self._borders: dict[ir.Node, int] = {}  # the elements around a convolution
        for layer in convolutions:
            ends = images[required(layer.node)], images[clamped_output(layer.node)]
            self._work[layer.node] = ends[1].fitted.rows * layer.size
            self._borders[layer.node] = sum(map(_elements, ends))
        for site in sites:
            for layer in () if site.is_image else site.readers:
                self._work[layer.node] = site.fitted.rows * layer.size
        self.multiply_adds = sum(self._work.values())

    def choose(
        self, found: Mapping[Site, Sequence[Candidate]], sensitivity: Mapping[Site, float]
    ) -> dict[Site, Candidate | None]:
        """`sensitivity` turns an error at a site into noise at the outputs."""
        offers = {
            site: (self._for_image if site.is_image else self._for_product)(
                site, options, sensitivity[site]
            )
            for site, options in found.items()
        }
        # Smoothing is always within reach, though beside a tiny layer it costs more than its share.
        smoothing = sum(_elements(site) * self._passes.scale for site in found if not site.is_image)
        return _within_budget(offers, max(SLACK * self._int8_share * self.multiply_adds, smoothing))

    def time(self, nodes: Sequence[ir.Node], *, in_float: bool) -> float:
        """Of the multiplications alone."""
        return (1 if in_float else self._int8_share) * sum(self._work.get(n, 0) for n in nodes)

    def crossing(self, site: Site) -> float:
        """Of an image, between codes and float."""
        return _elements(site) * self._passes.leave_codes

    def _in_float(self, nodes: Sequence[ir.Node]) -> float:
        return self.time(nodes, in_float=True) - self.time(nodes, in_float=False)

    def _for_image(self, site: Site, options: Sequence[Candidate], weight: float) -> list[_Offer]:
        best = min(options, key=lambda option: option.error)
        nodes = [layer.node for layer in site.readers] + ([site.writer] if site.writer else [])
        crossed = max(_elements(site), sum(self._borders.get(node, 0) for node in nodes))
        in_float = self._in_float(nodes) + crossed * self._passes.leave_codes
        return [_Offer(best, weight * best.input_error, 0), _Offer(None, 0, in_float)]

    def _for_product(self, site: Site, options: Sequence[Candidate], weight: float) -> list[_Offer]:
        return [_Offer(c, weight * c.error, cost) for c, cost in self.costs(site, options).items()]

    def costs(self, site: Site, options: Sequence[Candidate]) -> dict[Candidate, float]:
        """Of the ways to treat a product's input that the settings allow, beyond the plainest."""
        settings, passes, elements = self._settings, self._passes, _elements(site)
        # The runtime fuses a bias into a product with a dynamic range, but not with a static one.
        biased = sum(x.size // x.inner_size for x in site.readers if _adds_bias(x.node))
        costs = {
            Scheme.DYNAMIC_INT8: 0,
            Scheme.STATIC_INT8: site.fitted.rows * biased * passes.scale
            - elements * passes.find_range,
            Scheme.INT8_WEIGHT: self._in_float([layer.node for layer in site.readers])
            + 2 * elements * passes.scale,
        }
        if settings.is_static_only or settings.ranges:
            del costs[Scheme.DYNAMIC_INT8 if settings.is_static_only else Scheme.STATIC_INT8]
        return {
            option: costs[option.scheme] + elements * passes.scale * (option.smoothing is not None)
            for option in options
            if option.scheme in costs
        }


def _elements(site: Site) -> int:
    return site.fitted.rows and site.fitted.rows * len(site.fitted.low)


def _adds_bias(node: ir.Node) -> bool:
    return len(node.inputs) > 2 or any(n.op_type == "Add" for n in node.outputs[0].consumers())


def _within_budget(
    offers: Mapping[Site, list[_Offer]], budget: float
) -> dict[Site, Candidate | None]:
    """From the cheapest offers, keep taking the step that removes the most noise for its cost."""
    taken = {site: min(own, key=lambda o: (o.cost, o.noise)) for site, own in offers.items()}
    spent = sum(min(offer.cost, 0) for offer in taken.values())  # what the user forces is free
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
