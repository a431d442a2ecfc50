"""Carry out a `TypeAssignment`."""

from collections import defaultdict

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.former_names import note_renaming
from qwright.graph.retyping import cast_after, converted, retype_attributes, with_element
from qwright.quantization.masks import clamp_masks
from qwright.quantization.mixed_precision.assignment import TypeAssignment
from qwright.quantization.mixed_precision.limits import Limits
from qwright.quantization.mixed_precision.wiring import Slot
from qwright.rewrite.editor import Editor

_FLOAT = ir.DataType.FLOAT
_COPIED_BYTES = 1 << 16  # a larger constant that is read in both types is cast, and stored once


def emit_types(types: TypeAssignment, edit: Editor) -> None:
    wiring = types.wiring
    clamp_masks(
        types.masks, Limits.of(types.half).mask, edit
    )  # in float32 too, before a later Cast
    for value, slots in wiring.readers.items():
        if value not in wiring.writer:
            _convert_constants(
                [slot for slot in slots if types.stores_half(slot.unit)], types, edit
            )
    edit.flush()
    for node in wiring.nodes.values():
        if types.is_half(node):
            retype_attributes(node, _FLOAT, types.half)
    for value, writer in wiring.writer.items():
        is_half = types.is_half(writer)
        if is_half:
            value.type = with_element(value.type, types.half)
        others = [s for s in wiring.readers.get(value, ()) if types.is_half(s.unit) != is_half]
        if others:
            dtype = _FLOAT if is_half else types.half
            cast = cast_after(value, dtype, edit.fresh_name(f"{value.name}_{dtype.numpy().name}"))
            for slot in others:
                slot.connect(cast)
            if cast.is_graph_output() and cast.graph is edit.model.graph:
                note_renaming(value)
                cast.name, value.name = value.name, edit.fresh_name(f"{value.name}_{types.name}")
                value.shape = (
                    None  # an output's declared symbols may be wrong, and mislead a runtime
                )
                cast.doc_string, value.doc_string = value.doc_string, None
                cast.metadata_props.update(value.metadata_props)


def _convert_constants(slots: list[Slot], types: TypeAssignment, edit: Editor) -> None:
    by_value: dict[ir.Value, list[Slot]] = defaultdict(list)  # clamping has parted some
    for slot in slots:
        if (value := slot.value) is not None:
            by_value[value].append(slot)
    for value, readers in by_value.items():
        tensor, graph = constant_tensor(value), value.graph
        assert graph is not None
        is_only_half = len(readers) == len(value.uses()) + list(graph.outputs).count(value)
        if tensor is not None and is_only_half and value.is_initializer():
            value.const_value, value.type = converted(tensor, types.half), ir.TensorType(types.half)
            half = value
        elif tensor is not None and len(graph) and (is_only_half or tensor.nbytes <= _COPIED_BYTES):
            half = edit.constant(
                graph[0], converted(tensor, types.half), f"{value.name}_{types.name}"
            )
        else:
            half = cast_after(value, types.half, edit.fresh_name(f"{value.name}_{types.name}"))
        wide = None
        if not all(types.is_half(slot.unit) for slot in readers):  # runtimes fold this as they load
            wide = cast_after(half, _FLOAT, edit.fresh_name(f"{value.name}_float32"))
        for slot in readers:
            slot.connect(half if wide is None or types.is_half(slot.unit) else wide)
        edit.release(value)
