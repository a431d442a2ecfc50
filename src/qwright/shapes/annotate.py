"""Write what inference found into a model, and say what it could not find."""

import functools
from collections.abc import Callable, Iterator

import onnx_ir as ir

from qwright.graph.collector import collector_paused
from qwright.graph.walk import label, subgraphs
from qwright.report import Finding, ShapeReport, TensorInfo, counted, listed
from qwright.shapes.declared import declaration_of, fact_of
from qwright.shapes.dim import Dim, Size, equal, newest
from qwright.shapes.dim_text import read_expression
from qwright.shapes.engine import Engine
from qwright.shapes.facts import Fact, Kind, Pattern, type_name


@collector_paused()
def annotate(model: ir.Model) -> tuple[ShapeReport, list[str]]:
    """Give each computed value its type and shape. Returns the findings, and notes."""
    engine = Engine(model, certain=False)
    read = functools.cache(lambda name: read_expression(name, engine.symbols))
    described = functools.cache(_described)  # most tensors share their shape with many others
    tensors, stale, resolved = [], [], 0
    for value, repeats in _computed(model.graph, False):
        fact = engine.fact(value, engine.scope)
        if value.type is None and fact.dtype and fact.shape is not None:  # nothing to reconcile
            value.type, (value.shape, dims, is_resolved) = (
                ir.TensorType(fact.dtype),
                described(fact.shape, repeats),
            )
            tensors.append(TensorInfo(str(value.name), type_name(fact.dtype), list(dims)))
            resolved += is_resolved
            continue
        resolved += fact.is_resolved()
        if _contradicts(declared := fact_of(value.type, value.shape, read), fact):
            stale.append(f"'{value.name}' ({declared}, but is {fact})")
            value.shape = None
        is_interface = value.is_graph_output() and value.graph is model.graph
        _write(value, fact, _resolved_only if repeats else str, is_interface=is_interface)
        tensors.append(_info(value))
    for value in model.graph.outputs:  # those that no node computes
        if value.producer() is None and value.shape is None:
            _write(value, engine.fact(value, engine.scope), _resolved_only, is_interface=True)
    report = ShapeReport(
        inputs=[_info(value) for value in model.graph.inputs if not value.is_initializer()],
        outputs=[_info(value) for value in model.graph.outputs],
        tensors=tensors,
        resolved=resolved,
        assumptions=[
            Finding(text, list(map(label, at))) for text, at in engine.assumptions.items()
        ],
        lost=_grouped(engine.lost),
    )
    replaced = f"Replaced the stale type or shape of {counted(len(stale), 'tensor')}"
    return report, [f"{replaced}: {listed(stale, limit=2)}."] if stale else []


def _computed(graph: ir.Graph, repeats: bool) -> Iterator[tuple[ir.Value, bool]]:
    """Each node's outputs, and whether they are computed more than once in a run."""
    for node in graph:
        for subgraph in subgraphs(node):
            yield from _computed(subgraph, repeats or node.op_type != "If")
        yield from ((value, repeats) for value in node.outputs if value.name)


def _resolved_only(dim: Dim) -> str | None:
    """One symbol stands for one size in a run, so what varies between iterations gets no name."""
    return None if newest(dim) else str(dim)


def _described(shape: Pattern, repeats: bool) -> tuple[ir.Shape, list[int | str | None], bool]:
    name = _resolved_only if repeats else str
    dims = [name(size) if isinstance(size, Dim) else size for size in shape]
    return ir.Shape(dims, frozen=True), dims, Fact(ir.DataType.FLOAT, tuple(shape)).is_resolved()


def _write(
    value: ir.Value, fact: Fact, name: Callable[[Dim], str | None], *, is_interface: bool
) -> None:
    declared, shape = declaration_of(fact, name)
    if declared is None:
        return
    if value.type != declared:
        value.type = declared
    old = value.shape
    if shape is not None and old is not None and len(old) == len(shape):
        for axis, size in enumerate(fact.shape or ()):
            unresolved = size is None or newest(size) > 0
            if is_interface and unresolved and old[axis] != ir.SymbolicDim(None):
                shape[axis] = old[axis]  # its author's name says more than a fresh symbol
            shape.set_denotation(axis, old.get_denotation(axis))
    if shape is not None or not is_interface:
        value.shape = shape


def _contradicts(declared: Fact, found: Fact) -> bool:
    if declared.kind is not Kind.TENSOR or found.kind is not Kind.TENSOR:
        return False
    if declared.dtype and found.dtype and declared.dtype != found.dtype:
        return True
    if declared.shape is None or found.shape is None:
        return False
    return declared.rank != found.rank or any(map(_differs, declared.shape, found.shape))


def _differs(declared: Size | None, found: Size | None) -> bool:
    """A fixed size where the size varies is stale too: it was traced from one example."""
    if declared is None or found is None or newest(found):
        return False
    return (
        not equal(declared, found) if isinstance(declared, int) else equal(declared, found) is False
    )


def _info(value: ir.Value) -> TensorInfo:
    fact = fact_of(value.type, None, lambda _: None)
    shape = (
        None if value.shape is None else [d if isinstance(d, int) else d.value for d in value.shape]
    )
    return TensorInfo(str(value.name), str(fact).removesuffix("[...]"), shape)


def _grouped(lost: dict[ir.Node, str]) -> list[Finding]:
    groups: dict[str, list[str]] = {}
    for node, reason in lost.items():
        operator = f"{node.domain}.{node.op_type}".lstrip(".")
        groups.setdefault(f"{operator}: {reason}", []).append(label(node))
    return [Finding(text, nodes) for text, nodes in groups.items()]
