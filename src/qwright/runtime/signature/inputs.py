"""The role of each input. The graph's use of an input counts first, and its name last."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.operators import MICROSOFT, MOVES_DATA, attribute, operand, operator
from qwright.graph.walk import required_inputs
from qwright.runtime.readers.fitting import fixed_size, sizes_of
from qwright.runtime.signature.masks import Sense, Use, mask_uses


class InputRole(enum.StrEnum):
    IDS = "ids"
    MASK = "mask"
    POSITIONS = "positions"
    TYPES = "types"
    LENGTHS = "lengths"  # of each row of a batch
    CACHE = "cache"
    FLAG = "flag"  # zero asks for no cache, or for all logits
    ENCODER_STATE = "encoder state"
    IMAGE = "image"
    SOUND = "sound"
    VALUES = "values"


@dataclass(frozen=True)
class Input:
    role: InputRole
    sizes: Sequence[int | None]  # with None where one is open
    table_rows: int | None = None  # of the shortest table that it indexes
    sense: Sense | None = None  # if it hides positions. A mask that blends two tensors hides none.

    @property
    def is_content(self) -> bool:
        """Whether it is what a sample consists of, and does not merely go with that."""
        return self.role in _CONTENT and self.sense is None


_CONTENT = (
    InputRole.IDS,
    InputRole.ENCODER_STATE,
    InputRole.IMAGE,
    InputRole.SOUND,
    InputRole.VALUES,
)
# The first pattern that matches an input's name says what it holds.
_NAMES = {
    InputRole.FLAG: "use_cache|logits_to_keep",
    InputRole.POSITIONS: "position",
    InputRole.CACHE: "past|cache",
    InputRole.MASK: "mask",
    InputRole.TYPES: "type|segment",
}
_LOOKUPS = ("Gather", "GatherElements", f"{MICROSOFT}.GatherBlockQuantized")
_EMBEDDING_LAYERS = (
    f"{MICROSOFT}.EmbedLayerNormalization",
    f"{MICROSOFT}.QEmbedLayerNormalization",
)
_MOST_TYPES = 4  # rows of a table of token types
_SHORTEST_SOUND = 2000  # samples


def read_inputs(model: ir.Model) -> dict[str, Input]:
    values = required_inputs(model)
    rows = {value: _table_rows(value) for value in values}
    uses = mask_uses(model.graph, [v for v in values if rows[v] is None and _may_be_mask(v)])
    has_words = any(
        (count or 0) > _MOST_TYPES and _named_role(value, count) is not InputRole.POSITIONS
        for value, count in rows.items()
    )
    inputs = {}
    for value in values:
        role, own = _named_role(value, rows[value]), uses.get(value, [])
        sense = _sense(value, role, own)
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        is_certain = any(use.is_attention for use in own) or not (is_float or _is_image(value))
        if is_certain and sense is not None:
            role = InputRole.MASK
        role = role or _role(value, rows[value], has_words)
        inputs[str(value.name)] = Input(role, sizes_of(value), rows[value], sense)
    return inputs


def _may_be_mask(value: ir.Value) -> bool:
    """A single flag switches something on or off, and hides no position."""
    is_single = value.shape is not None and all(size == 1 for size in sizes_of(value))
    return isinstance(value.type, ir.TensorType) and not is_single


def _named_role(value: ir.Value, table_rows: int | None) -> InputRole | None:
    name = str(value.name).lower()
    role = next((role for role, pattern in _NAMES.items() if re.search(pattern, name)), None)
    is_words = (table_rows or 0) > _MOST_TYPES  # as in masked_input_ids
    return None if role is InputRole.MASK and is_words else role


def _sense(value: ir.Value, named: InputRole | None, uses: Sequence[Use]) -> Sense | None:
    if all(use.is_constant for use in uses):
        # Libraries agree that a 1 keeps, except in a mask "of padding".
        is_usual = named is InputRole.MASK and not uses and "pad" not in str(value.name).lower()
        return Sense.ONE_KEEPS if is_usual else None
    senses = {use.sense for use in uses if use.is_attention}
    is_added = uses[0].sense is Sense.ADDITIVE and len(sizes_of(value)) > 1
    if named is InputRole.MASK or is_added or _is_per_position(value):
        senses = senses or {use.sense for use in uses}
    return senses.pop() if len(senses) == 1 else None


def _is_per_position(value: ir.Value) -> bool:
    """Any float may multiply another. A mask has positions, and is spread over channels."""
    sizes, is_float = sizes_of(value), value.dtype is not None and value.dtype.is_floating_point()
    is_spread = sizes[-1:] == [1] or _leads_to(value, ("Unsqueeze",), ("Identity", "Cast", "Sub"))
    return len(sizes) > 1 and (is_spread or not is_float)


def _role(value: ir.Value, table_rows: int | None, has_words: bool) -> InputRole:
    if not isinstance(value.type, ir.TensorType):
        return InputRole.VALUES
    sizes, name, dtype = sizes_of(value), str(value.name).lower(), value.type.dtype
    if table_rows is not None:
        return InputRole.TYPES if has_words and table_rows <= _MOST_TYPES else InputRole.IDS
    if dtype.is_integer() and len(sizes) <= 1 and "len" in name:
        return InputRole.LENGTHS
    if dtype.is_floating_point() and len(sizes) == 3 and "encoder" in name:
        return InputRole.ENCODER_STATE
    if _is_image(value):
        return InputRole.IMAGE
    if not dtype.is_floating_point():
        return InputRole.IDS if dtype.is_integer() and not has_words else InputRole.VALUES
    is_long = bool(sizes) and (sizes[-1] or _SHORTEST_SOUND) >= _SHORTEST_SOUND
    is_mono = len(sizes) <= 2 or (len(sizes) == 3 and sizes[1] == 1)
    is_named = bool(re.search("audio|wav|speech|pcm|signal|input_values", name))
    is_filtered = _leads_to(value, ("Conv", "STFT"), ("Unsqueeze", "Reshape", "Pad"))
    is_sound = is_long and is_mono and (is_named or is_filtered)
    return InputRole.SOUND if is_sound else InputRole.VALUES


def _is_image(value: ir.Value) -> bool:
    sizes = sizes_of(value)
    if len(sizes) == 3:
        return 3 in (sizes[0], sizes[2]) and all(size is None or size > 8 for size in sizes[1:2])
    is_named = "channel" in str(value.shape).lower()
    return len(sizes) == 4 and (sizes[1] in (1, 3) or sizes[3] in (1, 3) or is_named)


def _leads_to(value: ir.Value, ends: Sequence[str], through: Sequence[str], steps: int = 4) -> bool:
    return any(
        operator(node) in ends
        or (
            steps
            and operator(node) in through
            and _leads_to(node.outputs[0], ends, through, steps - 1)
        )
        for node in value.consumers()
    )


def _table_rows(value: ir.Value) -> int | None:
    """Return the length of the shortest table that `value` is used to index."""
    bounds, pending = [], [value]
    while pending:
        for node, place in pending.pop().uses():
            name = operator(node)
            table, axis = None, 0
            if name in _LOOKUPS and place == 1:
                table = operand(node, 0)
                axis = attribute(node, "axis", attribute(node, "gather_axis", 0))
            elif name in _EMBEDDING_LAYERS and place in (0, 1):
                table = operand(node, 2 + 2 * place)
            elif place == 0 and (name in MOVES_DATA or name == "Cast"):
                pending += node.outputs
            if (shape := table_shape(table)) is not None and -len(shape) <= axis < len(shape):
                bounds.append(fixed_size(shape[axis]))
    return min(filter(None, bounds), default=None)


def table_shape(table: ir.Value | None) -> ir.Shape | None:
    """Exporters rarely state the shape of a table behind a Cast or a DQ."""
    while table is not None and table.shape is None and (node := table.producer()) is not None:
        if operator(node) == "Constant" and (tensor := attribute(node, "value")) is not None:
            return ir.Shape(tensor.shape)
        keeps_shape = operator(node) in ("Identity", "Cast", "DequantizeLinear", "QuantizeLinear")
        table = operand(node, 0) if keeps_shape else None
    return None if table is None else table.shape
