"""Observe the tensors that could be quantized, predict their errors, and measure what those do."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from qwright.quantization.candidates import Candidate, candidates
from qwright.quantization.int8.budget import Budget
from qwright.quantization.layers import Layer
from qwright.quantization.observe import observe
from qwright.quantization.plan import Plan, observable_layers
from qwright.quantization.samples import Samples
from qwright.quantization.sensitivity import output_loss
from qwright.quantization.settings import Settings
from qwright.quantization.sites import Site, can_be_equalized, image_sites, product_sites
from qwright.quantization.statistics import Moments
from qwright.report import progress
from qwright.targets import Scheme

_INTEGER = (Scheme.DYNAMIC_INT8, Scheme.STATIC_INT8)


class Study:
    """`sensitivity` turns a candidate's error into noise at the model's outputs."""

    def __init__(
        self, plan: Plan, model: ir.Model, settings: Settings, samples: Samples, scratch: Path
    ) -> None:
        self._model, self._settings, self._samples = model, settings, samples
        self._uses = Counter(choice.layer.stored for choice in plan.choices)
        layers = observable_layers(
            model, [c.layer for c in plan.converted() if c.scheme in _INTEGER]
        )
        self.convolutions = [layer for layer in layers if layer.node.op_type == "Conv"]
        self.images = image_sites(model.graph, self.convolutions)
        self.products = product_sites(x for x in layers if x.node.op_type != "Conv")
        sites, fits = self.images + self.products, settings.has_data and settings.effort != "low"
        dense = [layer for layer in layers if fits and not layer.is_grouped]
        self.moments: dict[Layer, Moments] = (
            observe(model, sites, dense, samples, scratch) if sites else {}
        )
        progress("Choosing ranges")
        self.found = {
            site: candidates(site, settings, may_smooth=self.may_smooth(site))
            for site in sites
            if site.fitted.rows and site.pooled_from is None
        }
        self.budget = Budget(sites, self.convolutions, settings)
        # Unmeasured, every tensor's plainest form is taken to do equal harm.
        self.sensitivity = {
            s: 1 / (max(c.error for c in own) or 1) for s, own in self.found.items()
        }
        self.is_measured = False

    def measure(self, effort: str, scratch: Path) -> None:
        probes = {site: best(own, Scheme.STATIC_INT8) for site, own in self.found.items()}
        few = self._samples.affordable(effort, len(probes) * self.budget.multiply_adds)
        measured = output_loss(self._model, probes, few, self._settings.target, scratch)
        self.sensitivity |= {
            s: noise / (probes[s].input_error or 1) for s, noise in measured.items()
        }
        self.is_measured = bool(measured)

    def may_smooth(self, site: Site) -> bool:
        """Smoothing changes the weights, so a shared one could no longer be stored once."""
        private = all(self._uses[layer.stored] == 1 for layer in site.readers)
        return private and (not site.is_image or can_be_equalized(site))


def best(options: Sequence[Candidate], scheme: Scheme) -> Candidate:
    return min((c for c in options if c.scheme is scheme), key=lambda candidate: candidate.error)
