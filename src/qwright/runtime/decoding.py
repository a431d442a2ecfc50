"""How a client picks each next token, by generation_config.json. It is always greedy here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qwright.kernels.formats import Array
from qwright.report import InputError

_USUAL_TOKENS, _MOST_TOKENS = 64, 224  # after an encoder
_MOST_CONTINUATION = 32  # of a prompt


@dataclass(frozen=True)
class Decoding:
    start: int | None  # the decoder's first token, after an encoder
    stops: Sequence[int]
    most_new_tokens: int
    context: int | None  # how many tokens the decoder can number
    allowed: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by position: one is forced
    suppressed: Sequence[int] = ()
    suppressed_at_first: Sequence[int] = ()

    @staticmethod
    def of(config: Mapping[str, Any], *, has_encoder: bool) -> "Decoding":
        """`config` is config.json, overlaid with generation_config.json."""
        try:
            return _read(config, has_encoder)
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"generation_config.json or config.json holds a bad value: {error}. Mend it."
            ) from error

    def choose(self, logits: Array, position: int, prompt: int) -> Array:
        """Return each row's token for this position, after a prompt of that many tokens."""
        if (allowed := self.allowed.get(position)) is not None:
            known = np.array([token for token in allowed if token < logits.shape[-1]] or [0])
            return np.asarray(known[logits[:, known].argmax(-1)])
        is_first = position == max(prompt, 1 + max(self.allowed, default=0))
        banned = [*self.suppressed, *(self.suppressed_at_first if is_first else ())]
        scores = logits.astype(np.float32)
        scores[:, [token for token in banned if token < logits.shape[-1]]] = -np.inf
        return np.asarray(scores.argmax(-1))


def _read(config: Mapping[str, Any], has_encoder: bool) -> Decoding:
    def tokens(key: str) -> list[int]:
        given = config.get(key)
        listed = given if isinstance(given, list) else [] if given is None else [given]
        return [token for token in map(int, listed) if token >= 0]

    starts = tokens("decoder_start_token_id") or tokens("bos_token_id")
    if has_encoder and not starts:
        raise InputError(
            "Neither generation_config.json nor config.json gives a decoder_start_token_id."
            " Copy them from the original model into the folder."
        )
    keys = ("max_target_positions", "n_positions", "max_position_embeddings", "context_length")
    wanted = [*tokens("max_new_tokens"), *tokens("max_length"), _USUAL_TOKENS][0]
    allowed = {int(place): [int(token)] for place, token in _forced(config) if token is not None}
    if has_encoder and (first := tokens("forced_bos_token_id")):
        allowed[1] = first
    return Decoding(
        starts[0] if has_encoder else None,
        tokens("eos_token_id"),
        max(1, min(wanted, _MOST_TOKENS if has_encoder else _MOST_CONTINUATION)),
        min(filter(None, (size for key in keys for size in tokens(key))), default=None),
        _with_whispers_prompt(allowed, config) if has_encoder else {},
        tokens("suppress_tokens"),
        tokens("begin_suppress_tokens"),
    )


def _forced(config: Mapping[str, Any]) -> Sequence[Sequence[Any]]:
    return config.get("forced_decoder_ids") or ()


def _with_whispers_prompt(
    allowed: dict[int, list[int]], config: Mapping[str, Any]
) -> dict[int, list[int]]:
    """After its start come a language, which is detected unless it is set, a task, and a flag."""
    if languages := config.get("lang_to_id"):
        named = str(config.get("language"))
        if (token := languages.get(named, languages.get(f"<|{named}|>"))) is not None:
            allowed[1] = [int(token)]
        allowed.setdefault(1, list(map(int, languages.values())))
        tasks = config.get("task_to_id") or {}
        if (task := config.get("task")) in tasks or (2 not in allowed and "transcribe" in tasks):
            allowed[2] = [int(tasks[task if task in tasks else "transcribe"])]
    flag = config.get("no_timestamps_token_id")
    if flag is not None and not config.get("return_timestamps") and [flag] not in allowed.values():
        allowed[1 + max(allowed, default=0)] = [int(flag)]
    return allowed
