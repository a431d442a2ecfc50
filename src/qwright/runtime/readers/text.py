"""Texts become token ids, and the other inputs that those imply."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import attribute, operand
from qwright.kernels.formats import Array
from qwright.report import InputError, brief, counted
from qwright.runtime.readers.chats import render_chats
from qwright.runtime.readers.fitting import Fitter, Sample, fixed_size, sizes_of
from qwright.runtime.readers.lines import read_lines
from qwright.runtime.readers.options import DataOptions
from qwright.runtime.readers.records import Chat, Texts
from qwright.runtime.readers.tokenizing import Tokenizing, load_tokenizer
from qwright.runtime.signature import Input, InputRole, Sense, Signature

if TYPE_CHECKING:
    from tokenizers import Encoding

MAX_TOKENS = 512  # of a text, where the model's length is open
MAX_SAMPLE_TOKENS = 2**20
MAX_TOTAL_TOKENS = 2**27  # with padding. The most lines of MAX_TOKENS each stay below it.
MAX_INPUT_VALUES = 2**28  # in a cache or a mask of fixed size


def read_text(
    path: Path, fitter: Fitter, signature: Signature, options: DataOptions
) -> Iterator[Sample]:
    inputs = {value: signature.inputs[str(value.name)] for value in fitter.required}
    candidates = [value for value, one in inputs.items() if one.role is InputRole.IDS]
    if not candidates:
        raise fitter.misfit(f"{path} is text, and no input takes token ids")
    ids = max(candidates, key=lambda v: (v.name == "input_ids", inputs[v].table_rows is not None))
    inputs = {value: one for value, one in inputs.items() if value is ids or not one.is_content}
    *outer, length = sizes_of(ids) or [None]
    batch, vocabulary = (outer[0] if outer else None) or 1, inputs[ids].table_rows

    _check_sizes(inputs, batch * (length or MAX_TOKENS))
    tables = [one.table_rows for one in inputs.values() if one.role is InputRole.POSITIONS]
    tokenizing = load_tokenizer(path, options, min(filter(None, tables), default=None), fitter.note)
    limits = [length] if length else [MAX_TOKENS, tokenizing.max_length]
    limit = min(filter(None, [*limits, tokenizing.positions, signature.max_tokens]))
    # A length says where a text ends only if the padding follows it.
    has_lengths = signature.inputs_in(InputRole.LENGTHS) and not signature.masks
    side = "right" if has_lengths else tokenizing.padding_side

    # First, so that too many are refused at once.
    lines = list(read_lines(path, fitter.note, options.text_fields))
    if len(lines) * (length or 0) > MAX_TOTAL_TOKENS:
        raise InputError(
            f"The {len(lines):,} texts in {path}, padded to {length:,} tokens, are past the limit"
            f" of {MAX_TOTAL_TOKENS:,} tokens. Give fewer."
        )
    texts, total = _encode(lines, tokenizing, limit, fitter, options), 0
    while group := list(itertools.islice(texts, batch)):
        origin, total = group[0][0], total + len(group)
        if len(group) < batch:
            if total < batch:
                found = counted(total, "text")
                raise fitter.misfit(f"{path} has {found}, short of a batch of {batch}")
            fitter.note(f"The last samples do not fill a batch of {batch}, and were left out.")
            return
        width = length or max(len(encoding) for _, encoding in group)
        for where, encoding in group:
            if vocabulary and (highest := max(encoding.ids)) >= vocabulary:
                raise InputError(
                    f"There is a token {highest:,} in {where}, and the model knows only"
                    f" {vocabulary:,}. Give the model's own --tokenizer."
                )
            encoding.pad(
                width, direction=side, pad_id=tokenizing.pad_id, pad_type_id=tokenizing.pad_type_id
            )
        mask = np.array([encoding.attention_mask for _, encoding in group])
        rows = {
            InputRole.IDS: np.array([encoding.ids for _, encoding in group]),
            InputRole.MASK: mask,
            InputRole.TYPES: np.array([encoding.type_ids for _, encoding in group]),
            InputRole.POSITIONS: _positions(mask, tokenizing.first_position),
        }
        yield origin, {str(value.name): _fill(value, one, rows) for value, one in inputs.items()}


def _check_sizes(inputs: dict[ir.Value, Input], tokens: int) -> None:
    way_out = "Export the model with smaller or open sizes."
    if tokens > MAX_SAMPLE_TOKENS:
        raise InputError(
            f"The model takes {tokens:,} tokens at once, past the limit of"
            f" {MAX_SAMPLE_TOKENS:,}. {way_out}"
        )
    for value, one in inputs.items():
        if (count := math.prod(size or 1 for size in one.sizes)) > MAX_INPUT_VALUES:
            raise InputError(
                f"'{value.name}' takes {count:,} values, past the limit of"
                f" {MAX_INPUT_VALUES:,}. {way_out}"
            )


def _encode(
    lines: Sequence[tuple[str, Texts | Chat]],
    tokenizing: Tokenizing,
    limit: int,
    fitter: Fitter,
    options: DataOptions,
) -> Iterator[tuple[str, "Encoding"]]:
    chats = [(origin, content) for origin, content in lines if isinstance(content, Chat)]
    rendered = iter(render_chats(chats, options))
    for origin, content in lines:
        text, *pair = (next(rendered),) if isinstance(content, Chat) else content
        try:
            encoding, is_cut = tokenizing.encode(
                text, limit, pair[0] if pair else None, special=not isinstance(content, Chat)
            )
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"Cannot tokenize {origin}: {brief(error)}.") from error
        if is_cut:
            fitter.note(f"Texts longer than {limit} tokens were cut to that.")
        if encoding is not None:
            yield origin, encoding


def _positions(mask: Array, first: int) -> Array:
    """Number each row from its first token, as transformers does."""
    if first:  # RoBERTa gives its padding the position before the first
        return np.asarray(mask.cumsum(axis=1) * mask + first - 1)
    return np.asarray(np.maximum(np.arange(mask.shape[1]) - mask.argmax(axis=1)[:, None], 0))


def _fill(value: ir.Value, wanted: Input, rows: dict[InputRole, Array]) -> Array:
    sizes, role = wanted.sizes, InputRole.MASK if wanted.sense else wanted.role
    array: Array
    if role is InputRole.FLAG:
        array = np.zeros([size or 1 for size in sizes])
    elif role is InputRole.LENGTHS:
        array = rows[InputRole.MASK].sum(axis=1).reshape(-1 if sizes else ())
    elif role is InputRole.CACHE:
        array = empty_cache(value, len(rows[InputRole.IDS]))
    elif role is InputRole.POSITIONS and len(sizes) == 1 and "cache" in str(value.name):
        array = np.arange(rows[role].shape[1])  # places in the cache, which padding takes too
    else:
        array = rows[role][0] if len(sizes) == 1 else rows[role]
    if role is InputRole.MASK:
        if len(sizes) == 2 and (past := (sizes[1] or 0) - array.shape[1]) > 0:
            array = np.pad(array, [(0, 0), (past, 0)])  # hides a cache of fixed length
        if len(sizes) > 2 and all(size == 1 for size in sizes[1:-1]):
            array = array.reshape(len(array), *[1] * (len(sizes) - 2), -1)
        array = (wanted.sense or Sense.ONE_KEEPS).mask_for(array != 0)
    # Ids stay wide, so that fitting sees an overflow.
    if role is InputRole.IDS or value.dtype is None:
        return array
    return array.astype(value.dtype.numpy())


def empty_cache(value: ir.Value, batch: int) -> Array:
    shape: list[int] = []
    for axis, dim in enumerate(value.shape or ()):
        if (size := fixed_size(dim)) is not None:
            shape.append(size)
        elif axis == 0 or "batch" in str(dim).lower():
            shape.append(batch)
        elif 0 not in shape and not re.search("head|dim", str(dim).lower()):
            shape.append(0)
        elif axis == 3 and (head := _head_size(value)):
            shape.append(head)
        else:
            raise InputError(f"Cannot tell the size of {dim} in {value.name}. Give --dim {dim}=N.")
    return np.zeros(shape, bool)


def _head_size(cache: ir.Value) -> int | None:
    """Where a cache leaves it open, the width of the attention's output tells."""
    for attention, _ in cache.uses():
        widths = sizes_of(attention.outputs[0])[-1:]
        for projection, _ in attention.outputs[0].uses():
            widths.append(attribute(projection, "K"))
            if projection.op_type == "MatMul" and (weight := operand(projection, 1)) is not None:
                widths += sizes_of(weight)[:1]
        if (heads := attribute(attention, "num_heads")) and (
            width := next(filter(None, widths), 0)
        ):
            return int(width // heads)
    return None
