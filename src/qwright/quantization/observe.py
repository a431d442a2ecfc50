"""Run the samples through the float model once, and keep what the plan and the rounding need."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from qwright.graph.cutting import Cut
from qwright.graph.names import Names
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import graphs_under, values_of
from qwright.quantization.layers import Layer
from qwright.quantization.samples import Samples
from qwright.quantization.shards import Lens, Watch, Window, observe_shard, shards
from qwright.quantization.sites import Site
from qwright.quantization.statistics import Moments
from qwright.quantization.workers import farm
from qwright.report import progress
from qwright.runtime.parts import Part, needed_after
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed
from qwright.shapes import Shapes
from qwright.shapes.facts import Kind

_WIDEST_MOMENTS = 1 << 14  # the matrix is as wide as it is tall: this is 1 GiB


def parts_of(
    model: ir.Model,
    with_moments: Sequence[Layer],
    scratch: Path,
    watched: Sequence[str] = (),
    nudged: Sequence[Layer] = (),
) -> list[Part]:
    """The model's names must be unique."""
    shapes = Shapes(model)
    values = (value for graph in graphs_under(model.graph) for value in values_of(graph))
    others = {str(value.name) for value in values if shapes[value].kind is not Kind.TENSOR}
    moments = {x.output: 4 * min(x.inner_size, _WIDEST_MOMENTS) ** 2 for x in with_moments}
    cut = Cut(Skeleton.of(model), others, moments)
    watched = list(dict.fromkeys([*watched, *(Window.of(layer).tensor for layer in with_moments)]))
    types = {layer.output: layer.weight.dtype for layer in nudged if layer.weight is not None}
    return [Part(piece, cut, watched, types, scratch) for piece in cut.pieces]


def observe(
    model: ir.Model,
    sites: Sequence[Site],
    with_moments: Sequence[Layer],
    samples: Samples,
    scratch: Path,
) -> dict[Layer, Moments]:
    """Fills each site's statistics, and returns the moments of these layers' inputs."""
    Names(model)
    parts = parts_of(model, with_moments, scratch, [str(site.value.name) for site in sites])
    observer = Observer(parts, sites, with_moments, samples)
    moments: dict[Layer, Moments] = {}
    for part in parts:
        moments |= observer.pass_through(part)
        part.release()
    return moments


class Observer:
    """Carries all samples through one part after another. Between two, they wait on disk."""

    def __init__(
        self,
        parts: Sequence[Part],
        sites: Sequence[Site],
        with_moments: Sequence[Layer],
        samples: Samples,
        *,
        levels_rows: bool = False,
    ) -> None:
        self._parts, self._levels_rows = parts, levels_rows
        self._signature = samples.judge.signature
        narrow = [layer for layer in with_moments if layer.inner_size <= _WIDEST_MOMENTS]
        self._windows = {
            part: {layer: Window.of(layer) for layer in narrow if layer.output in part.defines}
            for part in parts
        }
        self._lenses: dict[Part, dict[Site, Lens]] = {part: {} for part in parts}
        for site in sites:  # an input of the model is seen in the part of its first reader
            names = [str(site.value.name), *(layer.output for layer in site.readers)]
            home = next((p for n in names for p in parts if n in p.defines), parts[0])
            self._lenses[home][site] = Lens(names[0], site.is_image, not site.holds_mask)
        self._later = needed_after(parts, {part: self._watch(part, set()).taps for part in parts})
        self._states = samples.feeds

    def pass_through(self, part: Part) -> dict[Layer, Moments]:
        watch, total = self._watch(part, self._later[part]), len(self._states)
        place = f"part {self._parts.index(part) + 1:,} of {len(self._parts):,}"
        moments: dict[Window, Moments] = {}

        def advance() -> Iterator[Feed]:
            jobs, done = shards(self._states), 0
            for seen in farm(observe_shard, jobs, part, watch, nbytes=part.nbytes):
                for site, statistics in zip(self._lenses[part], seen.statistics, strict=True):
                    site.fitted.merge(statistics)
                while seen.moments:
                    window, sums = seen.moments.popitem()
                    if moments.setdefault(window, sums) is not sums:
                        moments[window].merge(sums)
                done += len(seen.states)
                progress(f"Observing {place}, sample {done:,} of {total:,}")
                yield from seen.states

        self._states = Spool(advance())
        return {x: moments[w] for x, w in self._windows[part].items() if moments[w].rows}

    def _watch(self, part: Part, later: set[str]) -> Watch:
        """Layers that see the same rows of the same tensor share their moments."""
        windows = list(dict.fromkeys(self._windows[part].values()))
        lenses = list(self._lenses[part].values())
        later = {*later, *self._signature.masks}
        return Watch(lenses, windows, self._signature, later, self._levels_rows)
