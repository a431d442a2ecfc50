"""Find data on which a check would compare nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qwright.report import InputError, counted, listed
from qwright.runtime.session import Feed
from qwright.runtime.signature import Signature
from qwright.verification.measures import tensors_in


class BadData(InputError):
    """Samples on which a check would compare nothing."""


def require_content(feeds: Iterable[Feed], signature: Signature) -> None:
    """Raise for data that is all zeros or all NaN, or that its masks hide whole."""
    names = {name for name, one in signature.inputs.items() if one.is_content}
    blank: dict[str, str] = {}
    for feed in feeds:
        for name in sorted(names):
            if not isinstance(given := feed.get(name), np.ndarray) or given.size <= 1:
                continue
            values = _counted(signature, name, feed, given)
            if _has_signal(values):
                return
            is_hidden = not values.size and name in signature.padding
            blank[name] = (
                f"'{signature.padding[name].mask}' hides every position of '{name}'"
                if is_hidden
                else f"'{name}' holds only {'NaN or infinity' if values.any() else 'zeros'}"
            )
    if blank:
        raise BadData(f"In the data, {listed(blank.values())}. Give real samples.")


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


def blind_data(feeds: Sequence[Feed], signature: Signature) -> BadData:
    """Return the error for data on which the original's outputs show nothing."""
    if spoiled := non_finite_inputs(feeds, signature):
        name, count = spoiled.most_common(1)[0]
        return BadData(
            f"In the data, '{name}' holds NaN or infinity, in {count:,} of the"
            f" {counted(len(feeds), 'sample')} tried, and the original gives no number to compare."
            " Fill in the missing values."
        )
    inputs = listed(f"'{name}'" for name, one in signature.inputs.items() if one.is_content)
    return BadData(
        f"On {counted(len(feeds), 'sample')} of the data, the original's outputs are empty, zero or"
        f" NaN, so nothing can be compared. Check that {inputs or 'each input'} is what it expects."
    )


def _counted(signature: Signature, name: str, feed: Feed, array: Any) -> Any:
    kept = signature.kept(name, array.shape, feed)
    return array if kept is None else array[np.broadcast_to(kept, array.shape)]


def _has_signal(values: Any) -> bool:
    if values.dtype.kind in "OUS":
        return bool(values.size)
    return bool((np.isfinite(values) & (values != 0)).any())
