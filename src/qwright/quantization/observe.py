"""Run the samples through the float model once, and keep what the plan and the rounding need."""

from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from qwright.graph.operators import attribute, required
from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.layers import Layer
from qwright.quantization.samples import Samples
from qwright.quantization.sites import Site
from qwright.quantization.statistics import Moments
from qwright.report import progress
from qwright.runtime.sizes import is_mask
from qwright.runtime.taps import Taps

_PATCHES_PER_SAMPLE = 192
_WIDEST_MOMENTS = 1 << 14  # the matrix is as wide as it is tall: this is 1 GiB


def observe(
    model: ir.Model,
    sites: Sequence[Site],
    with_moments: Sequence[Layer],
    samples: Samples,
    scratch: Path,
) -> dict[Layer, Moments]:
    """Fills each site's statistics, and returns the moments of these layers' inputs."""
    names = [str(site.value.name) for site in sites]
    taps = Taps(Skeleton.of(model), names, scratch)
    masks = [str(value.name) for value in model.graph.inputs if is_mask(value)]
    shared: dict[Hashable, tuple[Layer, Moments]] = {}
    moments = {
        layer: shared.setdefault(_window(layer), (layer, Moments()))[1]
        for layer in with_moments
        if layer.inner_size <= _WIDEST_MOMENTS
    }
    rng = np.random.default_rng(0)
    for index, (feed, is_fitted) in enumerate(samples.marked()):
        progress(f"Observing sample {index + 1:,} of {len(samples.everything):,}")
        tensors = taps.run(feed)
        visible = [feed[name] for name in masks if name in feed]
        for site, name in zip(sites, names, strict=True):
            for tensor in tensors[name]:
                (site.fitted if is_fitted else site.unseen).add(
                    _rows(tensor, site.is_image, visible)
                )
        for layer, sums in shared.values() if is_fitted else ():
            for tensor in tensors[str(required(layer.node).name)]:
                patches = _patches(tensor, layer, rng) if layer.kernel else None
                sums.add(_rows(tensor, False, visible) if patches is None else _finite(patches))
    return {layer: sums for layer, sums in moments.items() if sums.rows}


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
    rows = tensor.reshape(-1, tensor.shape[-1])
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
