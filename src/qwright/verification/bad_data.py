"""Find data on which a check would compare nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qwright.report import InputError, counted, listed
from qwright.runtime.data import Data
from qwright.runtime.session import Feed
from qwright.runtime.signature import Signature
from qwright.verification.measures import tensors_in


class BadData(InputError):
    """Samples on which a check would compare nothing."""


def require_content(data: Data, signature: Signature) -> None:
    """Raise for data that is all zeros or all NaN, or that its masks hide whole."""
    faults: dict[str, None] = {}
    for feed in data.feeds:
        if not (own := blanks(feed, signature)):
            return
        faults |= dict.fromkeys(own)
    raise BadData(f"In {data.name}, {listed(faults)}. Give real samples.")


def blanks(feed: Feed, signature: Signature) -> list[str]:
    """Say what is wrong with each input of a sample, unless one of them holds anything."""
    found = []
    for name in (name for name, one in signature.inputs.items() if one.is_content):
        if not isinstance(given := feed.get(name), np.ndarray) or given.size <= 1:
            continue
        if _has_signal(values := _counted(signature, name, feed, given)):
            return []
        found.append(
            f"'{name}' holds only {'NaN or infinity' if values.any() else 'zeros'}"
            if values.size
            else f"'{signature.padding[name].mask}' hides every position of '{name}'"
        )
    return found


def non_finite_inputs(feeds: Iterable[Feed], signature: Signature) -> Counter[str]:
    """Return how many samples hold NaN or infinity in each input, where no mask hides it."""
    return Counter(
        name
        for feed in feeds
        for name, one in signature.inputs.items()
        if one.is_content and isinstance(given := feed.get(name), np.ndarray)
        if given.dtype.kind == "f" and not np.isfinite(_counted(signature, name, feed, given)).all()
    )


def shows_anything(signature: Signature, names: Sequence[str], feed: Feed, outputs: Feed) -> bool:
    """Return whether any of these outputs holds a label, or a finite number other than 0."""
    return any(
        _has_signal(_counted(signature, name, feed, array))
        or (array.size and array.dtype.kind in "biu")
        for name in names
        for array in tensors_in(outputs[name])
    )


def blind_data(data: Data, signature: Signature) -> BadData:
    """Return the error for data on which the original's outputs show nothing."""
    feeds = data.feeds
    if spoiled := non_finite_inputs(feeds, signature):
        name, count = spoiled.most_common(1)[0]
        return BadData(
            f"In {data.name}, '{name}' holds NaN or infinity, in {count:,} of the"
            f" {counted(len(feeds), 'sample')} tried, and the original gives no number to compare."
            " Fill in the missing values."
        )
    inputs = listed(f"'{name}'" for name, one in signature.inputs.items() if one.is_content)
    return BadData(
        f"On {counted(len(feeds), 'sample')} of {data.name}, the original's outputs are empty, zero"
        f" or NaN, so nothing can be compared. Check that {inputs or 'each input'} is what it"
        " expects."
    )


def _counted(signature: Signature, name: str, feed: Feed, array: Any) -> Any:
    kept = signature.kept(name, array.shape, feed)
    return array if kept is None else array[np.broadcast_to(kept, array.shape)]


def _has_signal(values: Any) -> bool:
    if values.dtype.kind in "OUS":
        return bool(values.size)
    return bool((np.isfinite(values) & (values != 0)).any())
