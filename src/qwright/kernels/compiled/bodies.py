"""What each kernel does to a run of elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qwright.kernels.compiled.codecs import load, rounded, store
from qwright.kernels.compiled.sweep import Sweep
from qwright.kernels.execute import Kernel
from qwright.kernels.formats import FLOAT32, FORMATS, Integer


def quantize(kernel: Kernel, sweep: Sweep, x: Any, scales: Any, zeros: Any, out: Any) -> None:
    precision = kernel.precision
    to_integers = isinstance(FORMATS[np.dtype(kernel.out)], Integer)
    scale = sweep.parameter(
        lambda place: rounded(load(place, scales, kernel.scale), kernel.scale, precision)
    )
    if kernel.zero_point:
        zero = sweep.parameter(lambda place: load(place, zeros, kernel.zero_point))
    for place in sweep:
        values = rounded(load(place, x, kernel.x), kernel.x, precision)
        steps = rounded(values / scale(place), FLOAT32.name, precision)
        if to_integers:
            steps = steps.call("rint")
        if kernel.zero_point and to_integers:
            steps += zero(place)
        elif kernel.zero_point:
            steps -= steps.like(0) - zero(place)  # unlike adding 0, this keeps the sign of -0
        store(place, out, kernel.out, steps, kernel.saturate)


def dequantize(kernel: Kernel, sweep: Sweep, x: Any, scales: Any, zeros: Any, out: Any) -> None:
    scale = sweep.parameter(lambda place: load(place, scales, kernel.scale))
    if kernel.zero_point:
        zero = sweep.parameter(lambda place: load(place, zeros, kernel.zero_point))
    for place in sweep:
        steps = load(place, x, kernel.x)
        if kernel.zero_point:
            steps -= zero(place)
        store(place, out, kernel.out, steps * scale(place))


BODIES: dict[str, Callable[[Kernel, Sweep, Any, Any, Any, Any], None]] = {
    "quantize": quantize,
    "dequantize": dequantize,
}
