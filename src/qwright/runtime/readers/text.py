"""Texts become token ids, and the other inputs that those imply."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import attribute, operand
from qwright.kernels.formats import Array
from qwright.report import InputError, brief, counted, missing_extra
from qwright.runtime.readers.fitting import Fitter, Sample, fixed_size, sizes_of
from qwright.runtime.readers.lines import read_lines
from qwright.runtime.readers.options import DataOptions, find_beside, find_named
from qwright.runtime.signature import Input, InputRole, Sense, Signature

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

MAX_TOKENS = 512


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

    tokenizer = _load(path, fitter, options)
    limit = length or min(MAX_TOKENS, (tokenizer.truncation or {}).get("max_length", MAX_TOKENS))
    pads = [
        (tokenizer.padding or {}).get("pad_id"),
        *map(tokenizer.token_to_id, ("[PAD]", "<pad>")),
    ]
    pad = next((found for found in pads if found is not None), 0)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    texts, total = _encode(path, tokenizer, limit, fitter), 0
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
            encoding.pad(width, pad_id=pad)
        rows = {
            InputRole.IDS: np.array([encoding.ids for _, encoding in group]),
            InputRole.MASK: np.array([encoding.attention_mask for _, encoding in group]),
            InputRole.TYPES: np.array([encoding.type_ids for _, encoding in group]),
            InputRole.POSITIONS: np.tile(np.arange(width), (batch, 1)),
        }
        yield origin, {str(value.name): _fill(value, one, rows) for value, one in inputs.items()}


def _load(text: Path, fitter: Fitter, options: DataOptions) -> "Tokenizer":
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise missing_extra("text", "Reading text") from error
    if options.tokenizer is not None:
        path = find_named("tokenizer.json", options.tokenizer)
    elif found := find_beside("tokenizer.json", options.beside):
        path = found
        fitter.note(f"The text was tokenized with {path}.")
    else:
        raise InputError(
            f"{text} is text. Give --tokenizer: a tokenizer.json, or a Hugging Face repository."
        )
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"Cannot read {path} as a tokenizer.json: {brief(error)}.") from error


def _encode(
    path: Path, tokenizer: "Tokenizer", limit: int, fitter: Fitter
) -> Iterator[tuple[str, "Encoding"]]:
    room = max(1, limit - tokenizer.num_special_tokens_to_add(False))
    for origin, text in read_lines(path):
        try:
            encoding = tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"Cannot tokenize {origin}: {brief(error)}.") from error
        if len(encoding) > room:
            fitter.note(f"Texts longer than {limit} tokens were cut to that.")
            encoding.truncate(room)
        if len(encoding):
            yield origin, tokenizer.post_process(encoding)


def _fill(value: ir.Value, wanted: Input, rows: dict[InputRole, Array]) -> Array:
    sizes, role = wanted.sizes, InputRole.MASK if wanted.sense else wanted.role
    if role is InputRole.FLAG:
        array = np.zeros([size or 1 for size in sizes])
    elif role is InputRole.LENGTHS:
        array = rows[InputRole.MASK].sum(axis=1).reshape(-1 if sizes else ())
    elif role is InputRole.CACHE:
        array = np.zeros(_cache_shape(value, len(rows[InputRole.IDS])))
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


def _cache_shape(value: ir.Value, batch: int) -> list[int]:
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
    return shape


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
