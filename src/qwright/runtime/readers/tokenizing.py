"""A tokenizer, with what the configs beside it say about lengths, sides and positions."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from qwright.graph.hub import HubFile
from qwright.report import InputError, brief, missing_extra
from qwright.runtime.readers.options import (
    DataOptions,
    find_beside,
    find_named,
    home_of,
    read_config,
    read_json,
)

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Side: TypeAlias = Literal["left", "right"]

# Tokenizing takes hundreds of bytes for a character, so a long text is cut roughly first.
_CHARACTERS_PER_TOKEN, _FEWEST_CHARACTERS = 32, 10_000
# The model types that number their tokens from one past the padding index.
_LIKE_ROBERTA = (
    "camembert",
    "clap_text_model",
    "data2vec-text",
    "esm",
    "ibert",
    "layoutlmv3",
    "lilt",
    "longformer",
    "luke",
    "markuplm",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
)


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: "Tokenizer"  # which neither pads nor cuts
    max_length: int | None  # the tokenizer's own limit
    pad_id: int
    pad_type_id: int
    padding_side: Side
    truncation_side: Side
    first_position: int
    positions: int | None  # how many tokens the model can number

    def encode(
        self, text: str, limit: int, pair: str | None = None, special: bool = True
    ) -> tuple["Encoding | None", bool]:
        """Return up to `limit` tokens, or None for a text with none, and whether it was cut.

        `special` adds the special tokens, which a chat's template has written already.
        """
        texts = [text] if pair is None else [text, pair]
        added = self.tokenizer.num_special_tokens_to_add(pair is not None) if special else 0
        room = max(len(texts), limit - added)
        most = max(_FEWEST_CHARACTERS, _CHARACTERS_PER_TOKEN * room)
        first, *rest = (t[-most:] if self.truncation_side == "left" else t[:most] for t in texts)
        encodings = [self.tokenizer.encode(first, add_special_tokens=False)]
        # As the second of a pair, for its type ids.
        encodings += [self.tokenizer.encode("", part, add_special_tokens=False) for part in rest]
        lengths = [len(encoding) for encoding in encodings]
        is_cut = sum(lengths) > room or max(map(len, texts)) > most
        for encoding, kept in zip(encodings, _longest_first(lengths, room), strict=True):
            # A cut keeps the rest in pieces, and each piece of one text is paired with each of the
            # other. The second cut replaces them with one.
            encoding.truncate(kept + 1, direction=self.truncation_side)
            encoding.truncate(kept, direction=self.truncation_side)
        if not sum(lengths):
            return None, is_cut
        second = encodings[1] if rest else None
        return self.tokenizer.post_process(encodings[0], second, special), is_cut


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """Return how many tokens each text may keep. The shorter of two has up to half of the room."""
    if len(lengths) == 1:
        return [room]
    short = min(*lengths, room // 2)
    return [room - short, short] if lengths[0] > lengths[1] else [short, room - short]


def load_tokenizer(
    text: Path, options: DataOptions, position_rows: int | None, note: Callable[[str], None]
) -> Tokenizing:
    """Load the tokenizer for a file of text. `position_rows` bounds the model's position_ids."""
    tokenizer = _load(text, options, note)
    home = options.beside if options.tokenizer is None else home_of(options.tokenizer)
    path = find_beside("tokenizer_config.json", home)
    config = read_json(path, "a tokenizer's config") if path else {}
    padding, truncation = tokenizer.padding or {}, tokenizer.truncation or {}
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def side(key: str, own: dict[str, Any]) -> Side:
        if (given := config.get(key) or own.get("direction", "right")) not in ("left", "right"):
            raise InputError(f'The {key} in {path} is {given!r}. Make it "left" or "right".')
        return "left" if given == "left" else "right"

    stated = config.get("model_max_length", config.get("max_len"))
    if not isinstance(stated, int | float | None):
        raise InputError(f"The model_max_length in {path} is {stated!r}. Make it a number.")
    max_length = _least(stated, truncation.get("max_length"))
    pad_id = _pad_id(tokenizer, config.get("pad_token"), padding.get("pad_id"))

    model = read_config(options.beside) or (read_config(home) if home != options.beside else {})
    if "model_type" in model:
        padding_index = model.get("pad_token_id")
        padding_index = padding_index if isinstance(padding_index, int) else pad_id
        first = padding_index + 1 if model["model_type"] in _LIKE_ROBERTA else 0
    else:  # as with 514 rows for 512 tokens and a padding index of 1
        spare = position_rows - max_length if position_rows and max_length else 0
        first = spare if pad_id and spare == pad_id + 1 else 0
    rows = _least(position_rows, model.get("max_position_embeddings"), model.get("n_positions"))
    return Tokenizing(
        tokenizer,
        _sentence_length(options.beside) or _sentence_length(home) or max_length,
        pad_id,
        padding.get("pad_type_id", 0),
        side("padding_side", padding),
        side("truncation_side", truncation),
        first,
        _least(rows and rows - first),
    )


def _sentence_length(home: Path | HubFile | None) -> int | None:
    """Return sentence-transformers' limit, which it puts in place of the tokenizer's."""
    if (path := find_beside("sentence_bert_config.json", home)) is None:
        return None
    stated = read_json(path, "a sentence-transformers config").get("max_seq_length")
    if not isinstance(stated, int | float | None):
        raise InputError(f"The max_seq_length in {path} is {stated!r}. Make it a number.")
    return _least(stated)


def _load(text: Path, options: DataOptions, note: Callable[[str], None]) -> "Tokenizer":
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise missing_extra("text", "Reading text") from error
    if options.tokenizer is not None:
        path = find_named("tokenizer.json", options.tokenizer)
    elif found := find_beside("tokenizer.json", options.beside):
        path = found
        note(f"The text was tokenized with {path}.")
    else:
        raise InputError(
            f"{text} is text. Give --tokenizer: a tokenizer.json, or a Hugging Face repository."
            " For a model without one, such as a voice that takes phonemes, give .npz files."
        )
    content = read_json(path, "a tokenizer.json")  # tokenizers' own reader refuses a BOM
    try:
        return Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"Cannot read {path} as a tokenizer.json: {brief(error)}.") from error


def _least(*limits: object) -> int | None:
    """Return the lowest limit that is set. Configs write -1, 1e30 or null for none."""
    return min(
        (int(n) for n in limits if isinstance(n, int | float) and 1 <= n < 1e20), default=None
    )


def _pad_id(tokenizer: "Tokenizer", named: Any, own: int | None) -> int:
    named = named.get("content") if isinstance(named, dict) else named
    ids = [
        tokenizer.token_to_id(named) if isinstance(named, str) else None,
        own,
        *map(tokenizer.token_to_id, ("[PAD]", "<pad>")),
    ]
    return next((found for found in ids if found is not None), 0)
