"""Chats become text through the tokenizer's template."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qwright.graph.hub import HubFile
from qwright.report import InputError, brief, missing_extra
from qwright.runtime.readers.lines import MAX_CHARACTERS
from qwright.runtime.readers.options import DataOptions, find_beside, home_of, read_json
from qwright.runtime.readers.records import Chat

MAX_SECONDS = 10.0  # for one chat, and for all of them besides _SECONDS_PER_CHAT
MAX_BYTES = 2**31
_SECONDS_PER_CHAT = 0.01


def render_chats(chats: Sequence[tuple[str, Chat]], options: DataOptions) -> list[str]:
    """Return the text of each chat. A template is a program, so it runs in a process of its own."""
    if not chats:
        return []
    if importlib.util.find_spec("jinja2") is None:
        raise missing_extra("text", "Reading chats")
    home = options.beside if options.tokenizer is None else home_of(options.tokenizer)
    path, templates, tokens = _find_templates(home, chats[0][0])
    requests = [
        {
            "templates": templates,
            "tokens": tokens,
            "seconds": MAX_SECONDS,
            "bytes": MAX_BYTES,
            "characters": MAX_CHARACTERS,
        },
        *({"messages": chat.messages, "tools": chat.tools} for _, chat in chats),
    ]
    try:
        printed = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("rendering.py"))],
            input="\n".join(map(json.dumps, requests)).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            timeout=2 * MAX_SECONDS + _SECONDS_PER_CHAT * len(chats),
        ).stdout
    except subprocess.TimeoutExpired as error:
        printed = error.stdout or b""
    answers = [json.loads(line) for line in printed.split(b"\n")[:-1]]
    texts = [answer["text"] for answer in answers if "text" in answer]
    if len(texts) < len(chats):
        cause = answers[-1]["error"] if len(answers) > len(texts) else "it ran past its time limit"
        raise InputError(
            f"The chat template in {path} failed on {chats[len(texts)][0]}:"
            f" {brief(ValueError(cause))}. Correct the messages, or give plain text."
        )
    return texts


def _find_templates(
    home: Path | HubFile | None, origin: str
) -> tuple[Path, dict[str, str], dict[str, str]]:
    """Return the template's file, the templates by name, and the special tokens by name."""
    path = find_beside("tokenizer_config.json", home)
    config: dict[str, Any] = {}
    for file in filter(None, [find_beside("special_tokens_map.json", home), path]):
        config |= read_json(file, "a tokenizer's config")
    given = config.get("chat_template")
    if own := find_beside("chat_template.jinja", home):
        try:
            path, given = own, own.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read {own} as UTF-8 text: {brief(error)}.") from error
    named = given if isinstance(given, list) else [{"name": "default", "template": given}]
    templates = {
        str(one.get("name")): one["template"]
        for one in named
        if isinstance(one, dict) and isinstance(one.get("template"), str)
    }
    if path is None or not templates.get("default"):
        raise InputError(
            f"There are chat messages in {origin}, and the tokenizer has no chat template. Put its"
            " chat_template.jinja or tokenizer_config.json beside it, or give plain text."
        )
    return path, templates, _special_tokens(config)


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}
