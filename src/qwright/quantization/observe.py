"""Run the samples through the float model once, and keep what the plan and the rounding need."""

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from qwright.graph.cutting import Cut
from qwright.graph.names import Names
from qwright.graph.operators import attribute, required
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import graphs_under, values_of
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.layers import Layer
from qwright.quantization.samples import Samples
from qwright.quantization.sites import Site
from qwright.quantization.statistics import Moments
from qwright.quantization.workers import spread
from qwright.report import progress
from qwright.runtime.parts import Part, Taken, needed_after
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed
from qwright.runtime.sizes import is_mask
from qwright.shapes import Shapes
from qwright.shapes.facts import Kind

_PATCHES_PER_SAMPLE = 192
_WIDEST_MOMENTS = 1 << 14  # the matrix is as wide as it is tall: this is 1 GiB
_LOUDEST_ROW = 4  # times the energy of a sample's median row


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
    watched = list(dict.fromkeys([*watched, *map(_input, with_moments)]))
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
    observer = Observer(model, parts, sites, with_moments, samples)
    moments: dict[Layer, Moments] = {}
    for part in parts:
        moments |= observer.pass_through(part)
        part.release()
    return moments


class Observer:
    """Carries all samples through one part after another. Between two, they wait on disk.

    With `levels_rows`, no row counts for much more than the others. In a language model, the first
    token can be a thousand times louder than the rest, and would be all that the moments show.
    """

    def __init__(
        self,
        model: ir.Model,
        parts: Sequence[Part],
        sites: Sequence[Site],
        with_moments: Sequence[Layer],
        samples: Samples,
        *,
        levels_rows: bool = False,
    ) -> None:
        self._parts, self._samples, self._levels_rows = parts, samples, levels_rows
        self._masks = [str(value.name) for value in model.graph.inputs if is_mask(value)]
        narrow = [layer for layer in with_moments if layer.inner_size <= _WIDEST_MOMENTS]
        self._layers = {part: [x for x in narrow if x.output in part.defines] for part in parts}
        self._sites: dict[Part, list[Site]] = {part: [] for part in parts}
        for site in sites:  # an input of the model is seen in the part of its first reader
            names = [str(site.value.name), *(layer.output for layer in site.readers)]
            home = next((p for n in names for p in parts if n in p.defines), parts[0])
            self._sites[home].append(site)
        self._taps = {
            part: [str(s.value.name) for s in self._sites[part]] + list(map(_input, layers))
            for part, layers in self._layers.items()
        }
        self._later = needed_after(parts, self._taps)
        self._states = samples.everything
        self._rng = np.random.default_rng(0)

    def pass_through(self, part: Part) -> dict[Layer, Moments]:
        shared: dict[Hashable, tuple[Layer, Moments]] = {}
        moments = {
            layer: shared.setdefault(_window(layer), (layer, Moments()))[1]
            for layer in self._layers[part]
        }
        place = f"part {self._parts.index(part) + 1:,} of {len(self._parts):,}"
        later = {*self._later[part], *self._masks}

        def advance() -> Iterator[Feed]:
            for index, state in enumerate(self._states):
                progress(f"Observing {place}, sample {index + 1:,} of {len(self._states):,}")
                is_fitted = self._samples.is_fitted(index)
                state, tensors = part.run(state, later, self._taps[part])
                masks = [state[name] for name in self._masks if name in state]
                for site in self._sites[part]:
                    for tensor in tensors[str(site.value.name)]:
                        rows = _rows(tensor, site.is_image, [] if site.is_shared else masks)
                        (site.fitted if is_fitted else site.unseen).add(rows)
                for layer, sums in shared.values() if is_fitted else ():
                    self._add(sums, layer, tensors, masks)
                is_last = index + 1 == len(self._states)
                if is_last or any(sums.is_due for sums in moments.values()):
                    spread(Moments.flush, [sums for _, sums in shared.values()])
                yield state

        self._states = Spool(advance())
        return {layer: sums for layer, sums in moments.items() if sums.rows}

    def _add(self, sums: Moments, layer: Layer, tensors: Taken, masks: list[Array]) -> None:
        for tensor in tensors[_input(layer)]:
            if layer.kernel:
                rows = _finite(_patches(tensor, layer, self._rng))
            else:
                rows = _rows(tensor, False, masks)
            sums.add(_levelled(rows) if self._levels_rows else rows)


def _input(layer: Layer) -> str:
    return str(required(layer.node).name)


def _levelled(rows: Array) -> Array:
    energy = np.einsum("rc,rc->r", rows, rows, dtype=np.float64)
    most = _LOUDEST_ROW * np.median(energy)
    if not 0 < most < energy.max():
        return rows
    levelled: Array = rows * np.sqrt(most / np.maximum(energy, most)).astype(FLOAT32)[:, np.newaxis]
    return levelled


def _window(layer: Layer) -> Hashable:
    """Layers that see the same rows of the same tensor share their moments."""
    node = layer.node
    geometry = (tuple(attribute(node, name, ())) for name in ("strides", "dilations", "pads"))
    return required(node), layer.kernel, *geometry


def _rows(tensor: Array, is_image: bool, masks: list[Array]) -> Array:
    """One row for each position that no mask hides."""
    if is_image:
        channels_first = tensor[0] if len(tensor) == 1 else tensor.swapaxes(0, 1)
        return _finite(channels_first.reshape(tensor.shape[1], -1).T)
    rows = tensor.reshape(-1, *tensor.shape[-1:] or [1])
    for mask in masks:
        fits = mask.ndim == 2 and tensor.shape[:-1] in (mask.shape, (mask.size,))
        if fits and mask.any() and np.isin(mask, (0, 1)).all():
            return _finite(rows[mask.ravel() != 0])
    return _finite(rows)


def _finite(rows: Array) -> Array:
    """0 in place of NaN and infinity: every range holds 0 in any case."""
    rows = rows.astype(FLOAT32, copy=False)
    finite = np.isfinite(rows)
    return rows if finite.all() else np.where(finite, rows, FLOAT32.type(0))


def _patches(image: Array, layer: Layer, rng: np.random.Generator) -> Array:
    """Some of the windows that a convolution multiplies, each as a row with channels innermost."""
    node, rank = layer.node, len(layer.kernel)
    dilations, strides = (attribute(node, name) or [1] * rank for name in ("dilations", "strides"))
    spans = [(size - 1) * step + 1 for size, step in zip(layer.kernel, dilations, strict=True)]
    pads = attribute(node, "pads") or [0] * 2 * rank
    if attribute(node, "auto_pad", "").startswith("SAME"):
        pads = [span // 2 for span in spans] * 2
    if any(pads):
        image = np.pad(image, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = sliding_window_view(np.moveaxis(image, 1, -1), spans, tuple(range(1, rank + 1)))
    steps = (slice(None, None, step) for step in (1, *strides, 1, *dilations))
    windows = np.moveaxis(windows[tuple(steps)], rank + 1, -1)
    places = windows.shape[: rank + 1]
    chosen = rng.permutation(np.prod(places))[: _PATCHES_PER_SAMPLE * len(image)]
    patches: Array = windows[np.unravel_index(chosen, places)]
    return patches.reshape(len(chosen), layer.inner_size)
