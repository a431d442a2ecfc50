"""The frame around a page's sections."""

import base64
import hashlib
from importlib import resources
from xml.etree import ElementTree

from qwright.report.page.markup import Content, tag

SIGNATURE = '<meta name="generator" content="qwright">'
"""Near the start of every page, so that one can be told from a file that is not ours to replace."""


def document(title: str, *content: Content) -> str:
    style = tag("style")
    style.text = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.text.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="generator", content="qwright"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    )
    page = tag("html", head, tag("body", tag("main", *content)), lang="en")
    return f"<!DOCTYPE html>\n{ElementTree.tostring(page, encoding='unicode', method='html')}\n"
