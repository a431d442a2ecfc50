"""One-node models, and where a real back end puts them. Any target's table can be held to these.

    Specimen("Conv", [fed(1, 4, 8, 8), stored(4, 4, 3, 3)], {"group": 1}, codes="uint8")

Many specimens share one model, since starting a session costs more than compiling a node.
"""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

import qwright
from tests import backends

TAKEN, FALLS_BACK, FAILS = "taken", "falls back", "fails"
_SCALE = 1 / 16


@dataclass(frozen=True)
class Operand:
    shape: tuple
    is_stored: bool = False
    dtype: str | None = None  # the specimen's own, by default. Any other is never quantized.
    codes: str | None = None  # the specimen's own, by default; "none" leaves it in float
    axis: int | None = None  # of its scales
    block: int = 0
    zero_point: int = 0
    scale: float = _SCALE
    values: object = None


def fed(*shape, **options):
    return Operand(shape, **options)


def stored(*shape, **options):
    return Operand(shape, is_stored=True, **options)


def bias(size, **options):
    return stored(size, **{"codes": "int32", "scale": _SCALE**2, **options})


def literal(values, dtype="int64"):
    return stored(*np.shape(values), dtype=dtype, values=values)


@dataclass(frozen=True)
class Specimen:
    operator: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    dtype: str = "float32"
    codes: str | None = None  # with these, it is a node unit
    output_codes: str | None = None  # as in an `Operand`
    output_scale: float = _SCALE
    output_zero_point: int = 0
    outputs: int = 1
    clamp: str | None = None  # an operator between the node and its Q

    def having(self, **attributes):
        return replace(self, attributes=self.attributes | attributes)

    def given(self, index, operand):
        inputs = [*self.inputs, *[None] * (index + 1 - len(self.inputs))]
        return replace(self, inputs=[*inputs[:index], operand, *inputs[index + 1 :]])

    def but(self, **changes):
        return replace(self, **changes)

    def __str__(self):
        def text(x):
            changed = [f"{k}={v}" for k, v in vars(x).items() if v != getattr(Operand, k, v)]
            return f"{list(x.shape)}{changed or ''}"

        inputs = ", ".join(text(x) if x else "-" for x in self.inputs)
        kind = f"{self.codes or self.dtype}->{self.output_codes or ''}".removesuffix("->")
        return f"{self.operator}{self.attributes or ''} {kind} ({inputs})"


def _numpy_type(name):
    return next(t.numpy() for t in list(ir.DataType)[1:] if t.numpy().name == name)


def _onnx_type(name):
    return helper.np_dtype_to_tensor_dtype(_numpy_type(name))


class _Builder:
    def __init__(self, specimen, name):
        self.specimen, self.name = specimen, name
        self.graph = helper.make_graph([], name, [], [])

    def store(self, name, array):
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def convert(self, operator, source, like, codes):
        shape, attributes = (), {}
        if like.axis is not None:
            shape, attributes = (like.shape[like.axis],), {"axis": like.axis}
        if like.block:
            shape = list(like.shape)
            shape[like.axis] //= like.block
            attributes["block_size"] = like.block
        name = f"{source}{operator[0]}"
        scale = self.store(f"{name}s", np.full(shape, like.scale, self.specimen.dtype))
        zero = self.store(f"{name}z", np.full(shape, like.zero_point, _numpy_type(codes)))
        node = helper.make_node(operator, [source, scale, zero], [name], name, **attributes)
        self.graph.node.append(node)
        return name

    def operand(self, index, operand):
        name, own = f"{self.name}_in{index}", self.specimen
        codes = None if operand.dtype or operand.codes == "none" else operand.codes or own.codes
        dtype = codes or operand.dtype or own.dtype
        if operand.is_stored:
            values = np.arange(np.prod(operand.shape, dtype=int)).reshape(operand.shape) % 3 + 1
            values = values if operand.values is None else operand.values
            self.store(name, np.asarray(values).astype(_numpy_type(dtype)))
        else:
            declared = helper.make_tensor_value_info(name, _onnx_type(dtype), operand.shape)
            self.graph.input.append(declared)
        return self.convert("DequantizeLinear", name, operand, codes) if codes else name

    def build(self):
        own = self.specimen
        inputs = [self.operand(i, x) if x else "" for i, x in enumerate(own.inputs)]
        outputs = [f"{self.name}_out{index}" for index in range(own.outputs)]
        domain, _, op_type = own.operator.rpartition(".")
        node = helper.make_node(op_type, inputs, outputs, self.name, None, domain, **own.attributes)
        self.graph.node.append(node)
        if own.clamp:
            clamped = f"{self.name}_clamped"
            self.graph.node.append(helper.make_node(own.clamp, outputs, [clamped], clamped))
            outputs = [clamped]
        if (codes := own.output_codes or own.codes) not in (None, "none"):
            like = fed(scale=own.output_scale, zero_point=own.output_zero_point)
            outputs[0] = self.convert("QuantizeLinear", outputs[0], like, codes)
            if own.operator == "Split":
                outputs[1:] = [self.convert("QuantizeLinear", y, like, codes) for y in outputs[1:]]
        self.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        return self.graph


def model_of(specimens, opset=21):
    """The node of specimen 7 is named `case7`."""
    graph = helper.make_graph([], "specimens", [], [])
    for index, specimen in enumerate(specimens):
        graph.MergeFrom(_Builder(specimen, f"case{index}").build())
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    for output, found in zip(model.graph.output, _inferred_outputs(model), strict=True):
        output.CopyFrom(found)
    return model


def _inferred_outputs(model):
    """A contrib operator's output has its first input's type, and a shape left to the runtime."""
    inferred = onnx.shape_inference.infer_shapes(model)
    types = {x.name: x.type.tensor_type.elem_type for x in model.graph.input}
    for output in inferred.graph.output:
        if not output.type.tensor_type.elem_type:
            first = output.name.partition("_")[0] + "_in0"
            output.type.tensor_type.elem_type = types.get(first, onnx.TensorProto.FLOAT)
    return inferred.graph.output


def _indices(names):
    """The runtime adds to the name of a node that it replaces."""
    return {int(found[1]) for name in names if (found := re.match(r"case(\d+)", name))}


def observed(specimens, backend, opset=21):
    """What the back end does with each specimen. It falls back if its Q or DQ does, too."""
    try:
        session = backends.session(model_of(specimens, opset), backend)
    except Exception:
        if len(specimens) == 1:
            return [FAILS]
        half = len(specimens) // 2
        parts = specimens[:half], specimens[half:]
        return [fate for part in parts for fate in observed(part, backend, opset)]
    fallen = _indices(n for p in backends.assignment(session) if p.on_cpu for n in p.names)
    return [FALLS_BACK if index in fallen else TAKEN for index in range(len(specimens))]


def predicted(specimens, target, opset=21):
    found = qwright.check(model_of(specimens, opset), target=target).check
    fallen = _indices(name for group in found.fallbacks for name in group.nodes)
    failing = _indices(
        n for group in found.findings if group.effect == "fails" for n in group.nodes
    )
    return [
        FAILS if index in failing else FALLS_BACK if index in fallen else TAKEN
        for index in range(len(specimens))
    ]


def disagreements(specimens, target, opset=21):
    """A line for each specimen on which the table and the back end of that name differ."""
    fates = predicted(specimens, target, opset)
    loading = [i for i, fate in enumerate(fates) if fate != FAILS]
    batches = [loading, *([i] for i, fate in enumerate(fates) if fate == FAILS)]
    return [
        f"{specimens[index]}: the table says '{fates[index]}', the back end '{fate}'"
        for batch in filter(None, batches)
        for index, fate in zip(
            batch, observed([specimens[i] for i in batch], target, opset), strict=True
        )
        if fate != fates[index]
    ]
