"""Vector code that turns any format into float32 and back."""

import math
import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core.registry import cpu_target

from qwright.kernels.compiled.lanes import F16, F32, I32, Lanes, Operand, Place
from qwright.kernels.formats import BFLOAT16, E8M0, FLOAT16, FLOAT32, FORMATS, Float, Integer

EXPONENT = 0x7F800000
QUIET_NAN = 0x7FC00000
MANTISSA_BITS = 23
_WHOLE = 1.5 * 2**MANTISSA_BITS  # around which float32 holds only whole numbers
_PAST_ALL_CODES = 2.0**17  # whatever the zero point


def load(place: Place, array: Any, name: str) -> Lanes:
    return _decode(place.load(array, 8 * np.dtype(name).itemsize), name)


def load_data(place: Place, array: Any, name: str) -> Lanes:
    """As `load`, from an array that is read once, front to back."""
    place.prefetch(array, 8 * np.dtype(name).itemsize)
    return load(place, array, name)


def load_integers(place: Place, array: Any, name: str) -> Lanes:
    codes = place.load(array, 8 * np.dtype(name).itemsize)
    return _extended(codes.cast("zext", I32), _integer_format(name))


def with_float16_digits(values: Lanes) -> Lanes:
    """Round to float16's mantissa, with ties away from zero, and keep float32's range."""
    last_place = 1 << (MANTISSA_BITS - np.finfo(FLOAT16).nmant)
    return ((values.bits() + last_place // 2) & -last_place).as_float()


def rounded(values: Lanes, source: str, name: str) -> Lanes:
    """Values that were read from the format `source`, at the precision of the format `name`."""
    if name in (source, FLOAT32.name):
        return values
    return _decode(encode(values, name), name)


def _decode(codes: Lanes, name: str) -> Lanes:
    dtype = np.dtype(name)
    if dtype == FLOAT32:
        return codes.as_float()
    if dtype == FLOAT16 and _has_float16_instructions():
        # The fence stops LLVM from narrowing what follows to float16, which it does lane by lane.
        return codes.cast("bitcast", F16).cast("fpext", F32).call("arithmetic.fence")
    wide = codes.cast("zext", I32)
    if dtype == BFLOAT16:
        return (wide << 16).as_float()
    if dtype == E8M0:  # a bare exponent, whose smallest value is subnormal in float32
        powers = (wide << MANTISSA_BITS).at_least(_bits(2.0**-127))
        return powers.unless(wide > 254, QUIET_NAN).as_float()
    form = FORMATS[dtype]
    if isinstance(form, Float):
        return _decode_float(wide, form)
    return _extended(wide, form).cast("sitofp", F32)


def _extended(wide: Lanes, form: Integer) -> Lanes:
    if form.lowest < 0:
        return (wide << (32 - form.bits)) >> (32 - form.bits)
    return wide & form.highest if form.bits < 8 else wide


def encode_integers(values: Lanes, zero_point: Operand, name: str) -> Lanes:
    """Round to nearest even, add the zero point, and saturate. NaN gives the lowest code."""
    form, bits = _integer_format(name), 8 * np.dtype(name).itemsize
    is_signed = form.lowest < 0 or form.bits < bits
    if bits == 8 and values.width == 32 and _has("avx2") and not _has("avx512f"):
        codes = _bytes_by_avx2(values, zero_point, is_signed=is_signed)
    else:
        # One addition rounds, and leaves the integer in the low bits. Larger sums have larger bits.
        anchored = (values.at_least(-_PAST_ALL_CODES) + _WHOLE).bits()
        wide = anchored + (anchored.like(zero_point) - _bits(_WHOLE))
        lowest = -(1 << (bits - 1)) if is_signed else 0
        codes = wide.at_least(lowest).at_most(lowest + (1 << bits) - 1)
        codes = codes.cast("trunc", ir.IntType(bits))
    if form.bits == bits:
        return codes
    return codes.at_least(form.lowest).at_most(form.highest) & ((1 << form.bits) - 1)


def _bytes_by_avx2(values: Lanes, zero_point: Operand, *, is_signed: bool) -> Lanes:
    """AVX2 packs each half of a register apart. LLVM mends the order three times, and this once."""
    byte, word = ir.IntType(8), ir.IntType(16)
    values = values.unless(values > _PAST_ALL_CODES, _PAST_ALL_CODES)  # NaN converts to the lowest
    zeros = values.bits().like(zero_point).cast("trunc", word)
    halves = []
    for first in (0, 16):
        low, high = (
            values.pick(range(start, start + 8)).intrinsic("x86.avx.cvt.ps2dq.256", I32, 8)
            for start in (first, first + 8)
        )
        words = low.intrinsic("x86.avx2.packssdw", word, 16, high)
        own = zeros.pick([first + lane for lane in _in_fours(0, 2, 1, 3)])
        halves.append(words.intrinsic("sadd.sat.v16i16", word, 16, own))
    pack = "x86.avx2.packsswb" if is_signed else "x86.avx2.packuswb"
    return halves[0].intrinsic(pack, byte, 32, halves[1]).pick(_in_fours(0, 4, 1, 5, 2, 6, 3, 7))


def _in_fours(*groups: int) -> list[int]:
    return [4 * group + lane for group in groups for lane in range(4)]


def _integer_format(name: str) -> Integer:
    form = FORMATS[np.dtype(name)]
    assert isinstance(form, Integer)
    return form


def encode(values: Lanes, name: str, saturate: bool = False) -> Lanes:
    """Round to nearest even, in a float format."""
    dtype = np.dtype(name)
    if dtype == FLOAT32:
        return values.bits()
    element = ir.IntType(8 * dtype.itemsize)
    if dtype == FLOAT16 and _has_float16_instructions():
        return values.cast("fptrunc", F16).cast("bitcast", element)
    form = FORMATS[dtype]
    if dtype == BFLOAT16:
        bits = values.bits()
        codes = (bits + 0x7FFF + ((bits >> 16) & 1)).unless(values.is_nan(), bits | QUIET_NAN) >> 16
    else:
        assert isinstance(form, Float)
        codes = _encode_float(values, form, saturate)
    return codes.cast("trunc", element)


def _decode_float(codes: Lanes, form: Float) -> Lanes:
    sign_bit = 1 << (form.bits - 1)
    magnitude = codes & (sign_bit - 1)
    shift = MANTISSA_BITS - form.mantissa_bits
    normal = (magnitude << shift) + (_bits(form.smallest_normal) - (1 << MANTISSA_BITS))
    subnormal = magnitude.cast("sitofp", F32) * (form.smallest_normal / 2**form.mantissa_bits)
    bits = normal.unless(magnitude < (1 << form.mantissa_bits), subnormal.bits())
    if not form.has_negative_zero:
        bits = bits.unless(codes.compare("==", sign_bit), QUIET_NAN)
    elif form.has_infinity:
        bits = bits.unless(bits > _bits(form.highest), bits | EXPONENT)
    elif form.nan_code is not None:
        bits = bits.unless(bits > _bits(form.highest), QUIET_NAN)
    return (bits | ((codes & sign_bit) << (32 - form.bits))).as_float()


def _encode_float(values: Lanes, form: Float, saturate: bool) -> Lanes:
    # One step past the highest value lies the code for infinity or, without one, for NaN.
    ceiling = form.highest
    if form.nan_code is None:
        values = values.at_most(ceiling)
    elif not saturate:
        ceiling += 2.0 ** (math.floor(math.log2(ceiling)) - form.mantissa_bits)
    magnitude = values.call("fabs").at_most(ceiling)
    # Adding a power of two whose last bit is worth one step makes the hardware round to steps.
    shift = MANTISSA_BITS - form.mantissa_bits
    binade = (magnitude.bits() & EXPONENT).at_least(_bits(form.smallest_normal))
    anchor = binade + (shift << MANTISSA_BITS)
    steps = (magnitude + anchor.as_float()).bits() - anchor
    codes = steps + ((binade - _bits(form.smallest_normal)) >> shift)
    if form.nan_code is not None:
        codes = codes.unless(values.is_nan(), form.nan_code)
    signed = codes | ((values.bits() >> (32 - form.bits)) & (1 << (form.bits - 1)))
    return signed if form.has_negative_zero else codes.unless(codes > 0, signed)


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _has_float16_instructions() -> bool:
    """Without them LLVM calls a helper library, which numba does not link."""
    return _has("f16c") or platform.machine().lower() in ("arm64", "aarch64")


def _has(feature: str) -> bool:
    _triple, _cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")
