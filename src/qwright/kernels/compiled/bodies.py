"""What each kernel does to a run of elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite.ir import IntType

from qwright.kernels.compiled.codecs import (
    EXPONENT,
    encode,
    encode_integers,
    load,
    load_data,
    load_integers,
    rounded,
    with_float16_digits,
)
from qwright.kernels.compiled.lanes import F32, I32, Lanes, Place
from qwright.kernels.compiled.sweep import Accumulator, Sweep
from qwright.kernels.execute import Kernel
from qwright.kernels.formats import FLOAT16, FLOAT32, FORMATS, Integer
from qwright.kernels.packing import spread, squeezed


def quantize(kernel: Kernel, sweep: Sweep, x: Any, scales: Any, zeros: Any, out: Any) -> None:
    precision = kernel.precision
    to_integers = isinstance(FORMATS[np.dtype(kernel.out)], Integer)
    # A quotient of two float16 values is over 2**-23 of itself away from any tie between two
    # others. So it needs no tie-break, and a reciprocal's error cannot change how it rounds.
    is_half = to_integers and precision == FLOAT16.name
    is_inverted = is_half and not sweep.by_row

    def read_scale(place: Place) -> Lanes:
        scale = rounded(load(place, scales, kernel.scale), kernel.scale, precision)
        return scale.like(1) / scale if is_inverted else scale

    scale = sweep.parameter(read_scale)
    if kernel.zero_point:
        read = load_integers if to_integers else load
        zero = sweep.parameter(lambda place: read(place, zeros, kernel.zero_point))
    for place in sweep:
        values = rounded(load_data(place, x, kernel.x), kernel.x, precision)
        steps = values * scale(place) if is_inverted else values / scale(place)
        steps = with_float16_digits(steps) if is_half else rounded(steps, FLOAT32.name, precision)
        if to_integers:
            codes = encode_integers(steps, zero(place) if kernel.zero_point else 0, kernel.out)
        else:
            if kernel.zero_point:
                steps -= steps.like(0) - zero(place)  # unlike adding 0, this keeps the sign of -0
            codes = encode(steps, kernel.out, kernel.saturate)
        place.store(out, codes)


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
