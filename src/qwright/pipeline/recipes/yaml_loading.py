"""YAML as the values that JSON has, within limits. Only a YAML workflow imports this."""

import json
from typing import Any

import yaml

from qwright.report import InputError

_LARGEST = 1 << 20  # bytes, which PyYAML takes seconds to parse. Public workflows have under 20 kB.
_TAG = "tag:yaml.org,2002:"
_JSON_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str", "seq", "map")}


def load_yaml(content: bytes, limit: int) -> Any:
    """`limit` is for the characters of the values, with all aliases written out.

    Raises `InputError` past a limit, and `ValueError` for what is not YAML.
    """
    if len(content) > _LARGEST:
        raise InputError(f"A YAML workflow may have {_LARGEST >> 20} MB. Save it as JSON.")
    try:
        loader = yaml.SafeLoader(content)
        if (root := loader.get_single_node()) is None:
            return None
        # Before any value is built, since merge keys copy what they name.
        if _prepare(root, {}, limit) > limit:
            raise InputError(
                f"Its aliases expand to more than {limit >> 20} MB, or without end. Use fewer."
            )
        return json.loads(json.dumps(loader.construct_document(root)))  # so that nothing is shared
    except yaml.reader.ReaderError as error:
        if error.encoding != "unicode":
            raise UnicodeError from error
        raise ValueError(f"it has the control character {error.character:#x}") from None
    except yaml.MarkedYAMLError as error:
        fault = ", ".join(filter(None, (error.context, error.problem)))
        # A key without its colon shows only on the next line.
        mark = error.context_mark if "simple key" in fault else error.problem_mark
        raise ValueError(fault + _place(mark)) from None
    except (KeyError, IndexError):  # as PyYAML answers `!!bool maybe`
        raise ValueError("a value does not fit its tag") from None


def _prepare(node: yaml.Node, sizes: dict[yaml.Node, int], limit: int) -> int:
    """Mark keys, dates and times as text, and return the node's size with aliases written out."""
    if node in sizes:
        return sizes[node]
    sizes[node] = limit + 1  # which an alias inside the node itself gets
    is_scalar = isinstance(node, yaml.ScalarNode)
    is_time = is_scalar and node.tag in (_TAG + "int", _TAG + "float") and ":" in node.value
    if is_time or node.tag == _TAG + "timestamp":
        node.tag = _TAG + "str"
    if node.tag not in (*_JSON_TAGS, _TAG + "merge"):
        tag = node.tag.replace(_TAG, "!!")
        raise ValueError(f"a workflow has no use for the tag {tag}{_place(node.start_mark)}")
    children = [] if is_scalar else node.value
    if isinstance(node, yaml.MappingNode):
        children = [child for pair in node.value for child in pair]
        for key in children[::2]:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
    size = 1 + len(node.value) + sum(_prepare(child, sizes, limit) for child in children)
    sizes[node] = min(size, limit + 1)
    return sizes[node]


def _place(mark: yaml.Mark | None) -> str:
    return "" if mark is None else f" (at line {mark.line + 1}, column {mark.column + 1})"
