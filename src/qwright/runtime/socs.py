"""Qualcomm's chips, by the number that its compiler knows each by."""

import re

from qwright.report import unknown_name

DEFAULT_SOC = 60  # the one that the qnn target's table was held against

# The part number comes first. Android's `soc_id` is another numbering.
_NAMES = {
    30: ("SM8350", "888"),
    36: ("SM8450", "8 Gen 1"),
    37: ("SC8280X", "8cx Gen 3"),
    39: ("SA8295",),
    42: ("SM8475", "8+ Gen 1"),
    43: ("SM8550", "8 Gen 2"),
    52: ("SA8255",),
    57: ("SM8650", "8 Gen 3"),
    60: ("SC8380XP", "X Elite"),
    66: ("QCS8550",),
    69: ("SM8750", "8 Elite"),
    77: ("QCS9100",),
    82: ("QCS8300",),
    87: ("SM8850", "8 Elite Gen 5"),
    88: ("SC8480XP", "X2 Elite"),
}


def soc_number(given: str | int) -> int:
    """Any number passes: the compiler knows more chips than this table, and is asked later."""
    numbers = {name: number for number, names in _NAMES.items() for name in names}
    key = _plain(str(given))
    for name, number in numbers.items():
        if _plain(name) == key:
            return number
    if re.fullmatch(r"[0-9]{1,6}", text := str(given).strip()):
        return int(text)
    way_out = "Give its part number (SM8650), its name ('8 Gen 3') or QNN's number for it (57)."
    raise unknown_name("SoC", str(given), numbers, way_out)


def soc_name(number: int) -> str:
    return _NAMES[number][0] if number in _NAMES else f"SoC {number}"


def _plain(name: str) -> str:
    return re.sub(r"snapdragon|[\s_-]", "", name.lower()).replace("plus", "+")
