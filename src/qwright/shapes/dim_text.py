"""Read back a dim's name that qwright or PyTorch wrote as an expression."""

import ast
import warnings
from collections.abc import Callable, Mapping

from qwright.shapes.dim import Size, maximum, minimum, product

_LONGEST = 500  # characters
_HIGHEST_POWER = 4
_Fraction = tuple[Size, Size]  # PyTorch writes floor(n/2 + 1/2)

_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "min": minimum,
    "max": maximum,
    "floordiv": lambda a, b: a // b,
    "cleandiv": lambda a, b: a // b,
    "ceildiv": lambda a, b: -(-a // b),
    "mod": lambda a, b: a % b,
    "pythonmod": lambda a, b: a % b,
}


def read_expression(text: str, known: Mapping[str, Size]) -> Size | None:
    """None unless `text` is an expression in the `known` symbols. So `batch-size` stays a name."""
    if text in known:
        return known[text]
    if len(text) > _LONGEST:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _whole(ast.parse(text.strip(), mode="eval").body, known)
    except (SyntaxError, ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
        return None


def _whole(node: ast.expr, known: Mapping[str, Size]) -> Size:
    top, bottom = _fraction(node, known)
    if top % bottom != 0:
        raise ValueError("not a whole number")
    return top // bottom


def _fraction(node: ast.expr, known: Mapping[str, Size]) -> _Fraction:
    match node:
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            return known[name], 1
        case ast.Constant(value=int(number)):
            return int(number), 1
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            top, bottom = _fraction(operand, known)
            return -top, bottom
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(power))):
            if power <= _HIGHEST_POWER and isinstance(left, ast.Name | ast.Constant):
                return product([_whole(left, known)] * power), 1
        case ast.BinOp(left=left, op=operation, right=right):
            return _combine(operation, _fraction(left, known), _fraction(right, known))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            return _call(name.lower(), arguments, known)
    raise ValueError("not an integer expression")


def _combine(operation: ast.operator, left: _Fraction, right: _Fraction) -> _Fraction:
    (a, b), (c, d) = left, right
    match operation:
        case ast.Add():
            return a * d + c * b, b * d
        case ast.Sub():
            return a * d - c * b, b * d
        case ast.Mult():
            return a * c, b * d
        case ast.Div():
            return a * d, b * c
        case ast.FloorDiv():
            return (a * d) // (b * c), 1
        case ast.Mod():
            return (a * d) % (b * c), b * d
    raise ValueError("not an integer operation")


def _call(name: str, arguments: list[ast.expr], known: Mapping[str, Size]) -> _Fraction:
    if name in ("inttruediv", "floattruediv"):
        left, right = (_fraction(argument, known) for argument in arguments)
        return _combine(ast.Div(), left, right)
    if name in ("floor", "floortoint", "ceiling", "ceil", "ceiltoint"):
        ((top, bottom),) = (_fraction(argument, known) for argument in arguments)
        return (top if name.startswith("floor") else top + bottom - 1) // bottom, 1
    return _FUNCTIONS[name](*(_whole(argument, known) for argument in arguments)), 1
