"""Move the nodes of the current motif into an If, a Loop or a local function."""

from dataclasses import replace

from onnx import helper

from tests.fuzz.builder import BOOL, I64, MICROSOFT, Value
from tests.fuzz.layout_motifs import size_along


def opset_imports(g):
    versions = {"": g.opset, MICROSOFT: 1, "local": 1}
    return [helper.make_opsetid(domain, version) for domain, version in versions.items()]


def all_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def _take_body(g):
    """The motif's nodes and initializers, and the outer values that they read."""
    nodes, initializers = g.nodes, g.own_initializers
    inside = {"", *(tensor.name for tensor in initializers)}
    for node in all_nodes(nodes):
        inside.update(node.output)
        for attribute in node.attribute:
            inside.update(item.name for item in (*attribute.g.input, *attribute.g.initializer))
    read = dict.fromkeys(name for node in all_nodes(nodes) for name in node.input)
    g.begin(g.motif)
    return nodes, initializers, [g.values[name] for name in read if name not in inside]


def _like(g, value, shape=None):
    marks = {"rounded": value.rounded, "coarse": value.coarse, "slack": value.slack}
    return g.value(value.dtype, value.shape if shape is None else shape, **marks)


def _names(values):
    return [value.name for value in values]


def _infos(g, values):
    return [value.info(sizes=g.chance(0.5)) for value in values]


def in_if(g, results):
    """The branches have the same nodes under the same names, but one negates its floats."""
    nodes, initializers, _ = _take_body(g)
    others = [_like(g, value) for value in results]
    endings = [
        helper.make_node("Neg" if old.dtype.kind == "f" else "Identity", [old.name], [new.name])
        for old, new in zip(results, others, strict=True)
    ]
    plain = helper.make_graph(nodes, "plain", [], _infos(g, results), initializers)
    negated = helper.make_graph(nodes + endings, "negated", [], _infos(g, others), initializers)
    kind = g.one_of("input", "constant", "size")
    if kind == "size":
        condition = g.op("Greater", size_along(g, g.pick(), 0), g.one_of(-1, 2), dtype=BOOL)
    else:
        condition = g.input(BOOL, ()) if kind == "input" else g.constant(g.chance(0.5))
    branches = dict(zip(("then_branch", "else_branch"), g.shuffled([plain, negated]), strict=True))
    outputs = [_like(g, value) for value in results]
    g.nodes.append(helper.make_node("If", [condition.name], _names(outputs), **branches))
    return outputs


def in_loop(g, results):
    """Two turns. The first result is carried where it fits an input, and all others are stacked."""
    nodes, initializers, outer = _take_body(g)
    turn, going, still_going = g.value(I64, ()), g.value(BOOL, ()), g.value(BOOL, ())
    first = results[0]
    # A second turn would magnify whatever a rule may change in the first.
    fits = [v for v in outer if v in g.pool and Value(v.name, first.dtype, first.shape) == v]
    starts = fits[:1] if replace(first, name="") == Value("", first.dtype, first.shape) else []
    carried = [_like(g, start) for start in starts]
    for start, inner in zip(starts, carried, strict=True):
        for node in all_nodes(nodes):
            node.input[:] = [inner.name if name == start.name else name for name in node.input]
    nodes = [*nodes, helper.make_node("Identity", [going.name], [still_going.name])]
    inputs = [turn.info(), going.info(), *_infos(g, carried)]
    body = helper.make_graph(
        nodes, "body", inputs, [still_going.info(), *_infos(g, results)], initializers
    )
    outputs = [_like(g, first) for _ in starts]
    outputs += [_like(g, value, (2, *value.shape)) for value in results[len(starts) :]]
    given = _names([g.integers(2), g.constant(True), *starts])
    g.nodes.append(helper.make_node("Loop", given, _names(outputs), body=body))
    return outputs


def in_function(g, results):
    if any(node.domain == MICROSOFT for node in all_nodes(g.nodes)):
        return results  # onnx and its runtime cannot infer their types there, and refuse the model
    passed = (g.values[name] for node in g.nodes if node.domain == "local" for name in node.input)
    if any("int4" in value.dtype.name for value in passed):
        return results  # the runtime passes no 4-bit tensor from one function to another
    nodes, initializers, outer = _take_body(g)
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in initializers]
    name, body = f"function{len(g.functions)}", constants + nodes
    g.functions.append(
        helper.make_function("local", name, _names(outer), _names(results), body, opset_imports(g))
    )
    outputs = [_like(g, value) for value in results]
    g.nodes.append(helper.make_node(name, _names(outer), _names(outputs), domain="local"))
    return outputs


WRAPPERS = (in_if, in_if, in_loop, in_function)
