"""The process that renders chat templates. It imports nothing of qwright, to start quickly.

It reads JSON lines, first the settings and then the chats, and answers each chat with one.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import sys
from typing import NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_TODAY = datetime.datetime(2025, 1, 1)  # so that samples are the same on every day


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _serve() -> None:
    settings = json.loads(sys.stdin.buffer.readline())
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(resource.RLIMIT_AS, (settings["bytes"], settings["bytes"]))
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    # Jinja's own tojson escapes HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    compiled = functools.cache(lambda name: environment.from_string(settings["templates"][name]))
    room = settings["characters"]
    for line in sys.stdin.buffer:
        faulthandler.dump_traceback_later(settings["seconds"], exit=True)  # even inside C code
        try:
            chat = json.loads(line)
            has_tools = chat["tools"] is not None and "tool_use" in settings["templates"]
            text = compiled("tool_use" if has_tools else "default").render(
                **chat,
                **settings["tokens"],
                documents=None,
                add_generation_prompt=chat["messages"][-1]["role"] != "assistant",
            )
            if (room := room - len(text)) < 0:
                _refuse(f"its texts are past the limit of {settings['characters']:,} characters")
            print(json.dumps({"text": text}), flush=True)
        except Exception as error:  # a template can raise anything
            cause = "it ran past its memory limit" if isinstance(error, MemoryError) else str(error)
            print(json.dumps({"error": cause[:1000] or type(error).__name__}), flush=True)
            return


if __name__ == "__main__":
    _serve()
