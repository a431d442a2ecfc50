"""Walk a model once, and find a `Fact` for every value."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import is_overridable
from qwright.graph.walk import label
from qwright.report import InputError, listed
from qwright.shapes import operators  # noqa: F401 (importing registers the rules)
from qwright.shapes.call import Call, Contradiction, Unknown
from qwright.shapes.declared import dim_names, fact_of, input_symbols, name_of_unnamed
from qwright.shapes.dim import Dim, Size
from qwright.shapes.dim_text import read_expression
from qwright.shapes.facts import LONGEST_EXPRESSION, MOST_REVISITS, Fact, Kind, carries_values
from qwright.shapes.registry import SHAPE_RULES, VALUE_RULES, Output, ShapeRule, resolve_type
from qwright.shapes.schemas import infer_with_onnx, output_types

_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass
class Scope:
    """What a graph shares with its subgraphs. Each call of a function has one of its own."""

    opsets: Mapping[str, int]
    facts: dict[ir.Value, Fact] = field(default_factory=dict)
    arguments: Mapping[str, ir.Attr] | None = None  # None where the caller is not known
    omitted: frozenset[ir.Value] = frozenset()
    lengths: set[Size] = field(default_factory=set)  # sizes of tensors, and so never negative
    always_runs: bool = True
    in_function: bool = False

    def inner(self) -> "Scope":
        return replace(self, lengths=set(self.lengths), always_runs=False)


class Engine:
    """With `certain`, for rewrites, nothing is assumed, and only the inputs' shapes are believed.

    A node that no run can pass then has unknown outputs. Otherwise it raises an `InputError`.
    """

    def __init__(self, model: ir.Model, *, certain: bool) -> None:
        self.model = model
        self.certain = certain
        self.symbols = input_symbols(model, expressions=not certain)
        self.assumptions: dict[str, dict[ir.Node, None]] = defaultdict(dict)
        self.lost: dict[ir.Node, str] = {}  # where all inputs were known, and an output is not
        self.serial = 0
        self.revisits = 0
        self.scope = Scope(_opsets(model.opset_imports))
        self._taken = {name for value in model.graph.outputs for name in dim_names(value)}
        self._declared_only: dict[str, Dim] = {}
        self._broadcasts: dict[frozenset[Size], Size] = {}
        self._broadcast_from: dict[Size, frozenset[Size]] = {}
        self.run(model.graph, [self._input(value) for value in model.graph.inputs], self.scope)

    def run(self, graph: ir.Graph, inputs: Sequence[Fact], scope: Scope) -> list[Fact]:
        facts = scope.facts
        for value, fact in zip(graph.inputs, inputs, strict=False):
            facts[value] = self._completed(fact, None)
        for node in graph:
            self.visit(node, scope)
        if scope is not self.scope:
            self.revisits += len(graph)
        return [self.fact(value, scope) for value in graph.outputs]

    def fact(self, value: ir.Value, scope: Scope) -> Fact:
        fact = scope.facts.get(value)
        if fact is None:
            tensor = value.const_value if value.is_initializer() else None
            fact = scope.facts[value] = Fact() if tensor is None else Fact.of_tensor(tensor)
        return fact

    def visit(self, node: ir.Node, scope: Scope) -> None:
        inputs = [
            None if value is None or value in scope.omitted else self.fact(value, scope)
            for value in node.inputs
        ]
        call = Call(node, inputs, node.attributes.data, scope, self)
        key = (node.domain, node.op_type)
        rule, reason = SHAPE_RULES.get(key), "a size depends on data"
        results: Sequence[Output] = ()
        try:
            if scope.in_function and any(a.ref_attr_name for a in call.attributes.values()):
                known, rule = rule, None
                call.attributes, rule = _bound_attributes(node, scope), known
            results = self._infer(call, rule)
        except Unknown as unknown:
            reason = str(unknown) or reason
        except Contradiction as contradiction:
            if scope.always_runs and not self.certain:
                raise _cannot_run(call, contradiction) from None
            reason = f"it cannot run: {contradiction}"
        except _MALFORMED:
            reason = "its inputs or attributes are not well formed"
        serial, gaps = self.serial, False
        for index, value in enumerate(node.outputs):
            result = results[index] if index < len(results) else None
            fact = result if isinstance(result, Fact) else _typed(call, rule, index, result)
            if fact.shape is None and fact.kind is Kind.TENSOR and value.name:
                fact, gaps = self._as_declared(value, fact), True
            fact = self._completed(fact, node)
            if index == 0 and results and (compute := VALUE_RULES.get(key)):
                fact = _with_values(call, fact, compute)
            scope.facts[value] = fact
        if (gaps or self.serial > serial) and all(f is None or f.is_resolved() for f in inputs):
            outputs = [scope.facts[value] for value in node.outputs if value.name]
            if not all(fact.is_resolved() for fact in outputs):
                self.lost[node] = reason

    def _infer(self, call: Call, rule: ShapeRule | None) -> Sequence[Output]:
        if self.model.functions and (
            function := self.model.functions.get(call.node.op_identifier())
        ):
            return self._call(function, call)
        if rule is None:
            return infer_with_onnx(call)
        results = rule.infer(call)
        return results if isinstance(results, list) else [results]

    def _call(self, function: ir.Function, call: Call) -> list[Fact]:
        if self.revisits > MOST_REVISITS:
            raise Unknown("the functions expand to too many nodes")
        defaults = {n: a for n, a in function.attributes.items() if a.value is not None}
        scope = Scope(
            _opsets(function.opset_imports),
            arguments=defaults | dict(call.attributes),
            omitted=frozenset(v for index, v in enumerate(function.inputs) if not call.has(index)),
            lengths=call.scope.lengths,
            always_runs=call.scope.always_runs,
            in_function=True,
        )
        return self.run(function.graph, [fact or Fact() for fact in call.inputs], scope)

    def run_alone(self, function: ir.Function) -> Scope:
        """What holds in a function's body whoever calls it."""
        scope = Scope(_opsets(function.opset_imports), always_runs=False, in_function=True)
        self.run(function.graph, [], scope)
        return scope

    def fresh(self, node: ir.Node | None) -> Dim:
        """A symbol for a size that nothing else is known to equal."""
        stem = "size" if node is None else node.op_type.lower()
        while True:
            self.serial += 1
            name = f"{stem}_{self.serial}"
            if name not in self.symbols and name not in self._taken:
                return Dim.symbol(name, self.serial)

    def assume(self, node: ir.Node, assumption: str) -> bool:
        if not self.certain:
            self.assumptions[assumption][node] = None
        return not self.certain

    def broadcast_of(self, a: Size, b: Size) -> Size | None:
        """The same sizes broadcast to the same size, in whatever order they meet."""
        return self._broadcasts.get(self._sources(a, b))

    def note_broadcast(self, a: Size, b: Size, result: Size) -> Size:
        sources = self._sources(a, b)
        if result not in (a, b) and len(sources) <= 8:
            self._broadcasts[sources], self._broadcast_from[result] = result, sources
        return result

    def _sources(self, *sizes: Size) -> frozenset[Size]:
        return frozenset().union(*(self._broadcast_from.get(size, [size]) for size in sizes))

    def _input(self, value: ir.Value) -> Fact:
        if value.is_initializer() and not is_overridable(value):
            return self.fact(value, self.scope)
        fact = fact_of(value.type, value.shape, self.symbols.get)
        if fact.shape is None:
            return fact
        sizes = list(fact.shape)
        for axis in (axis for axis, size in enumerate(sizes) if size is None):
            name = name_of_unnamed(value, axis)
            while name in self.symbols:
                name += "_"
            sizes[axis] = self.symbols[name] = Dim.symbol(name)
        return Fact(fact.dtype, tuple(sizes))

    def _as_declared(self, value: ir.Value, inferred: Fact) -> Fact:
        if self.certain:
            return inferred if inferred.dtype else fact_of(value.type, None, self.symbols.get)
        declared = fact_of(value.type, value.shape, self._read_declared)
        return declared if inferred.dtype is None else Fact(inferred.dtype, declared.shape)

    def _read_declared(self, name: str) -> Size:
        if (size := read_expression(name, self.symbols)) is not None:
            return size
        if name not in self._declared_only:
            self.serial += 1
            self._taken.add(name)
            self._declared_only[name] = Dim.symbol(name, self.serial)
        return self._declared_only[name]

    def _completed(self, fact: Fact, node: ir.Node | None) -> Fact:
        if fact.shape is None or not any(map(_needs_symbol, fact.shape)):
            return fact
        return Fact(
            fact.dtype, tuple(self.fresh(node) if _needs_symbol(s) else s for s in fact.shape)
        )


def _needs_symbol(size: Size | None) -> bool:
    return size is None or (type(size) is Dim and len(size.text) > LONGEST_EXPRESSION)


def _typed(
    call: Call, rule: ShapeRule | None, index: int, shape: tuple[Size | None, ...] | None
) -> Fact:
    if rule is None:
        return Fact()
    sources = rule.types or output_types(call.node.op_type, call.opset)
    try:
        return Fact(resolve_type(sources[min(index, len(sources) - 1)], call), shape)
    except (Contradiction, *_MALFORMED):
        return Fact(None, shape)


def _with_values(call: Call, fact: Fact, compute: Callable[[Call, Fact], object]) -> Fact:
    if fact.may_have_values or not carries_values(fact.dtype, fact.shape):
        return fact
    try:
        found = compute(call, fact)
        if found is None:
            return fact
        values = np.asarray(found, object).reshape(fact.static_shape() or ())
    except (Unknown, Contradiction, *_MALFORMED):
        return fact
    return Fact(fact.dtype, fact.shape, values)


def _bound_attributes(node: ir.Node, scope: Scope) -> dict[str, ir.Attr]:
    if scope.arguments is None:
        raise Unknown("its attributes come from the function's caller")
    bound = {
        name: scope.arguments.get(own.ref_attr_name) if own.ref_attr_name else own
        for name, own in node.attributes.items()
    }
    return {name: attribute for name, attribute in bound.items() if attribute is not None}


def _opsets(imports: Mapping[str, int]) -> dict[str, int]:
    return {"" if domain == "ai.onnx" else domain: version for domain, version in imports.items()}


def _cannot_run(call: Call, contradiction: Contradiction) -> InputError:
    given = listed(str(fact) for fact in call.inputs if fact is not None)
    return InputError(
        f"The model cannot run: {call.node.op_type} node '{label(call.node)}' is given {given},"
        f" but {contradiction}. Check its inputs' shapes, or export it again."
    )
