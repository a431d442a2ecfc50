"""How sentence-transformers makes one vector of a text's tokens."""

import contextlib
from pathlib import Path

from qwright.graph.hub import HubFile
from qwright.report import InputError
from qwright.runtime.readers.options import find_beside, read_json


def read_pooling(model: Path | HubFile | None) -> dict[str, str]:
    """Return it as the key "pooling", or nothing if the model has no such module."""
    if (path := find_beside("1_Pooling/config.json", model)) is not None:
        with contextlib.suppress(InputError):
            config = read_json(path, "a config")
            # Older releases have a flag for each, such as pooling_mode_cls_token.
            flags = (key.split("_")[2] for key in config if config[key] is True and "_mode_" in key)
            return {"pooling": str(config.get("pooling_mode") or next(flags, "mean"))}
    return {}
