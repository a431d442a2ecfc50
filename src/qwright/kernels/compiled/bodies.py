"""What each kernel does to a run of elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite.ir import IntType

from qwright.kernels.compiled.codecs import EXPONENT, encode, load, load_data, rounded
from qwright.kernels.compiled.lanes import F32, I32, Lanes
from qwright.kernels.compiled.sweep import Accumulator, Sweep
from qwright.kernels.execute import Kernel
from qwright.kernels.formats import FLOAT32, FORMATS, Integer
from qwright.kernels.packing import spread, squeezed


def quantize(kernel: Kernel, sweep: Sweep, x: Any, scales: Any, zeros: Any, out: Any) -> None:
    precision = kernel.precision
    to_integers = isinstance(FORMATS[np.dtype(kernel.out)], Integer)
    scale = sweep.parameter(
        lambda place: rounded(load(place, scales, kernel.scale), kernel.scale, precision)
    )
    if kernel.zero_point:
        zero = sweep.parameter(lambda place: load(place, zeros, kernel.zero_point))
    for place in sweep:
        values = rounded(load_data(place, x, kernel.x), kernel.x, precision)
        steps = rounded(values / scale(place), FLOAT32.name, precision)
        if to_integers:
            steps = steps.call("rint")
        if kernel.zero_point and to_integers:
            steps += zero(place)
        elif kernel.zero_point:
            steps -= steps.like(0) - zero(place)  # unlike adding 0, this keeps the sign of -0
        place.store(out, encode(steps, kernel.out, kernel.saturate))


def dequantize(kernel: Kernel, sweep: Sweep, x: Any, scales: Any, zeros: Any, out: Any) -> None:
    scale = sweep.parameter(lambda place: load(place, scales, kernel.scale))
    if kernel.zero_point:
        zero = sweep.parameter(lambda place: load(place, zeros, kernel.zero_point))
    for place in sweep:
        steps = load_data(place, x, kernel.x)
        if kernel.zero_point:
            steps -= zero(place)
        place.store(out, encode(steps * scale(place), kernel.out), past_cache=kernel.past_cache)


def value_range(kernel: Kernel, sweep: Sweep, x: Any, lows: Any, highs: Any, counts: Any) -> None:
    low = Accumulator(sweep, lows, F32, Lanes.at_most, math.inf)
    high = Accumulator(sweep, highs, F32, Lanes.at_least, -math.inf)
    count = Accumulator(sweep, counts, I32, Lanes.__add__, 0)
    for place in sweep:
        values = load_data(place, x, kernel.x)
        non_finite = (values.bits() & EXPONENT).compare("==", EXPONENT)
        low.add(place, values.unless(non_finite, math.inf))
        high.add(place, values.unless(non_finite, -math.inf))
        count.add(place, non_finite.cast("zext", I32))
    for accumulator in (low, high, count):
        accumulator.finish()


def pack(kernel: Kernel, sweep: Sweep, x: Any, _scales: Any, _zeros: Any, out: Any) -> None:
    per_byte = np.dtype(kernel.x).itemsize
    for place in sweep:
        place.store(out, squeezed(place.load(x, 8 * per_byte), per_byte).cast("trunc", IntType(8)))


def unpack(kernel: Kernel, sweep: Sweep, x: Any, _scales: Any, _zeros: Any, out: Any) -> None:
    per_byte = np.dtype(kernel.out).itemsize
    for place in sweep:
        place.store(out, spread(place.load(x, 8).cast("zext", IntType(8 * per_byte)), per_byte))


BODIES: dict[str, Callable[[Kernel, Sweep, Any, Any, Any, Any], None]] = {
    body.__name__: body for body in (quantize, dequantize, value_range, pack, unpack)
}
