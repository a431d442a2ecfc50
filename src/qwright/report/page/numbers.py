"""Figures as text. Any of them may be absent, infinite or not a number."""

import math
from typing import TypeGuard


def is_finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def figure(value: float | None, style: str = ".3g", unit: str = "") -> str:
    if value is None:
        return "\N{EN DASH}"
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        text = "∞" if value > 0 else "-∞"
    else:
        text = format(value, style if abs(value) < 1e12 else ".3g")
    if text[0] == "-":
        text = "\N{MINUS SIGN}" + text[1:]
    return f"{text} {unit}".rstrip()


def decibels(value: float | None) -> str:
    return figure(value, ".1f", "dB")


def milliseconds(value: float | None) -> str:
    return figure(value, ",.1f" if value and value >= 10 else ".3g", "ms")


def share(value: float) -> str:
    """A small share does not round to nothing."""
    if 0 < value < 1e-5:
        return "<0.001%"
    return f"{100 * value:.2g}%" if 0 < value < 0.01 else figure(value, ".1%")
