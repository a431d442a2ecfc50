"""A grid for every tensor at either width, and a width for every node."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import attribute, operand, operator, required
from qwright.graph.walk import label, reads
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.quantization.candidates import Candidate, candidates
from qwright.quantization.layers import Layer, find_layers, is_on_the_left
from qwright.quantization.masks import Masks
from qwright.quantization.observe import observe
from qwright.quantization.plan import Choice
from qwright.quantization.ranges import grid_for
from qwright.quantization.samples import Samples
from qwright.quantization.search.twin import Twin
from qwright.quantization.sensitivity import output_loss
from qwright.quantization.settings import Settings
from qwright.quantization.sites import Site, can_be_equalized
from qwright.quantization.whole.mixed_scales import nodes_with_mixed_scales
from qwright.quantization.whole.units import Units
from qwright.quantization.whole.widths import Costs, wide_nodes
from qwright.report import Change, Decline, Fidelity, progress
from qwright.runtime.signature import Signature
from qwright.targets import Scheme

_HEADROOM = 1.5  # 16 bits can spare it for values that no sample showed
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "HardSigmoid", "Clip", "Cast")


@dataclass(frozen=True)
class WholePlan:
    units: Units
    choices: dict[ir.Node, Choice]  # of the layers whose weights have a scale for each channel
    grids: dict[tuple[ir.Value, int], QuantParams]  # by root and width
    wide: set[ir.Node]
    clamped: int

    def width(self, node: ir.Node) -> int:
        return 16 if node in self.wide else 8

    def input_grid(self, node: ir.Node) -> QuantParams:
        return self.grids[self.units.root[required(node)], self.width(node)]

    def on(self, twin: Twin, units: Units) -> "WholePlan":
        """`units` are the twin's."""
        return WholePlan(
            units,
            {twin[n]: replace(c, layer=twin.layer(c.layer)) for n, c in self.choices.items()},
            {(twin[root], width): grid for (root, width), grid in self.grids.items()},
            {twin[node] for node in self.wide},
            self.clamped,
        )

    def changes(self) -> list[Change]:
        computing = (node for node in self.units.results if not self.units.only_moves(node))
        counts = Counter(f"static-{self.width(node)}-bit" for node in computing)
        counts["clamp-mask"] = self.clamped
        return [Change(name, Fidelity.LOSSY, n) for name, n in counts.most_common() if n]

    def declines(self) -> list[Decline]:
        groups: dict[str, list[str]] = {}
        for node, reason in self.units.refusals.items():
            groups.setdefault(reason, []).append(label(node))
        return [Decline("static", reason, nodes) for reason, nodes in groups.items()]


class WholeStudy:
    def __init__(
        self, model: ir.Model, settings: Settings, samples: Samples, masks: Masks, scratch: Path
    ) -> None:
        self._model, self._settings, self._samples = model, settings, samples
        self._clamped, self._scratch = len(masks.uses), scratch
        self._units = units = Units(
            model, settings, nodes_with_mixed_scales(model, samples, scratch)
        )
        self.layers = {
            x.node: x for x in find_layers(model) if x.node in units.results and _is_plain(x)
        }
        sites = units.sites(self.layers)
        content = _made_from_content(model, samples.judge.signature)
        for site in sites:
            site.holds_mask = site.value in masks.values or site.value not in content
        dense = [x for x in self.layers.values() if not x.is_grouped and settings.effort != "low"]
        self._moments = observe(model, sites, dense, samples, scratch) if sites else {}
        progress("Choosing ranges")
        self._narrow: dict[Site, Candidate] = {}
        for site in sites:
            may_smooth = site.is_image and site.writer in self.layers and can_be_equalized(site)
            self._narrow[site] = _at_8_bits(site, settings, masks, may_smooth=may_smooth)
        self._noises: dict[str, dict[ir.Value, float]] = {}

    def plan(self) -> WholePlan:
        units, settings, grids = self._units, self._settings, {}
        choices = {
            node: Choice(layer, Scheme.STATIC_INT8, None, moments=self._moments.get(layer))
            for node, layer in self.layers.items()
        }
        for site, best in self._narrow.items():
            assert best.grid is not None
            grids[site.value, 8], grids[site.value, 16] = (
                best.grid,
                _at_16_bits(site, best, settings),
            )
            if best.smoothing is not None and site.writer is not None:
                choices[site.writer] = replace(
                    choices[site.writer], output_smoothing=best.smoothing
                )
                for reader in site.readers:
                    choices[reader.node] = replace(choices[reader.node], smoothing=best.smoothing)
        if settings.mixes_widths:
            wide = wide_nodes(units, Costs(units, self.layers), self.noise(settings.effort))
        else:
            wide = set(units.results if settings.activations.endswith("16") else ())
        return WholePlan(units, choices, grids, wide, self._clamped)

    def noise(self, effort: str) -> dict[ir.Value, float]:
        """Of each root at 8 bits. Unmeasured, all its own noise is taken to reach the outputs."""
        if effort in self._noises:
            return self._noises[effort]
        units, samples = self._units, self._samples
        probes = {site: candidate for site, candidate in self._narrow.items() if site.fitted.rows}
        rows = {site.value: site.fitted.rows for site in probes}
        work = sum(x.size * rows.get(units.results[n][0], 0) for n, x in self.layers.items())
        few = samples.affordable(effort, work * len(probes))
        measured = output_loss(self._model, probes, few, self._settings.target, self._scratch)
        at_outputs = {units.root.get(value) for value in self._model.graph.outputs}
        noise = self._noises[effort] = {}
        for site, candidate in probes.items():
            assert candidate.grid is not None
            power = float(site.fitted.energy.mean()) / site.fitted.rows
            own = min(1, float(candidate.grid.scale) ** 2 / 12 / power) if power else 0
            noise[site.value] = measured.get(site, own) + own * (site.value in at_outputs)
        return noise

    def weight_noise(self, noise: Mapping[ir.Value, float]) -> dict[ir.Node, float]:
        """A layer passes on its weight's error as it does its input's."""
        return {
            layer.node: noise[site.value] * c.weight_error / c.input_error / len(site.readers)
            for site, c in self._narrow.items()
            for layer in site.readers
            if c.input_error
        }


def _made_from_content(model: ir.Model, signature: Signature) -> set[ir.Value]:
    """Return the values that depend on more than masks, shapes and constants."""
    found = {value for value in model.graph.inputs if value.name not in signature.masks}
    for node in model.graph:
        if operator(node) not in ("Shape", "Size") and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def _is_plain(layer: Layer) -> bool:
    """Other constants get one scale each."""
    node = layer.node
    if operator(node) not in ("Conv", "MatMul", "Gemm") or is_on_the_left(layer):
        return False
    if layer.weight is None or (len(layer.weight.shape) > 2) != (node.op_type == "Conv"):
        return False
    if constant_tensor(node.inputs[0]) is not None:
        return False
    if attribute(node, "transA") or any(attribute(node, n, 1) != 1 for n in ("alpha", "beta")):
        return False
    bias, columns = constant_tensor(operand(node, 2)), layer.size // layer.inner_size
    shapes = ((columns,), (1, columns))
    return operand(node, 2) is None or (bias is not None and bias.shape.numpy() in shapes)


def _extremes(site: Site, smoothing: Array | None) -> tuple[float, float]:
    """A lookup gives its table's codes, so the range must hold rows that no sample read."""
    if site.writer and site.writer.op_type.startswith("Gather"):
        table = constant(site.writer.inputs[0])
        assert table is not None
        return float(table.min(initial=0)), float(table.max(initial=0))
    factors = 1 if smoothing is None else smoothing
    if not site.fitted.rows:
        return 0, 0
    return float(np.min(site.fitted.low / factors)), float(np.max(site.fitted.high / factors))


def _at_8_bits(site: Site, settings: Settings, masks: Masks, *, may_smooth: bool) -> Candidate:
    storage = settings.activations.replace("16", "8")
    whole = grid_for(*_extremes(site, None), storage)
    if not site.fitted.rows:
        return Candidate(Scheme.STATIC_INT8, None, whole, 0, 0)
    found = candidates(site, replace(settings, activations=storage), may_smooth=may_smooth)
    best = min((c for c in found if c.scheme is Scheme.STATIC_INT8), key=lambda c: c.error)
    must_not_clip = site.value in masks.values or operator(site.writer).startswith(
        ("Gather", "Softmax")
    )
    return replace(best, grid=whole) if must_not_clip else best


def _at_16_bits(site: Site, narrow: Candidate, settings: Settings) -> QuantParams:
    low, high = _extremes(site, narrow.smoothing)
    last = operator(site.value.producer())
    room = 1 if last in _BOUNDED or last.startswith("Gather") else _HEADROOM
    return grid_for(room * low, room * high, settings.activations.replace("8", "16"))
