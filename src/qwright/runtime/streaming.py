"""A model whose state outputs feed its state inputs, chunk after chunk of a recording.

A recording is a feed without the state, whose arrays have one more axis in front: the steps.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.walk import required_inputs
from qwright.kernels.formats import Array
from qwright.report import InputError, listed
from qwright.runtime.readers.fitting import fixed_size, sizes_of
from qwright.runtime.session import Feed

_TENSE = re.compile(
    "in(put)?|out(put)?|old|new|prev(ious)?|next|past|present|init(ial)?|final|last|n"
)
_STATE = re.compile(r"state|hidden|cell|cache|mem|buffer|(?<![a-z])(h|c|hx|cx)n?(?![a-z])")


@dataclass(frozen=True)
class Stream:
    states: Mapping[str, str]  # for each state input, the output that is fed back to it
    initial: Mapping[str, Array]

    @staticmethod
    def of(model: ir.Model, missing: Collection[str], named: Mapping[str, str]) -> "Stream | None":
        """Pair each input that the data lacks with an output. None if one can have none.

        `named` has the pairs that the user gave.
        """
        inputs = {str(value.name): value for value in required_inputs(model)}
        outputs = {str(value.name): value for value in model.graph.outputs}
        for state, output in named.items():
            if not (
                state in inputs and output in outputs and _fits(inputs[state], outputs[output])
            ):
                raise InputError(
                    f"--state {state}={output} must name an input and an output of one type and"
                    f" shape. The inputs are {listed(inputs)}, and the outputs {listed(outputs)}."
                )
        options = {
            name: [x for x in outputs if _fits(inputs[name], outputs[x])] for name in missing
        }
        if not (options or named) or not all(options.values()):
            return None
        states = _paired({x: own for x, own in options.items() if x not in named}, dict(named))
        if outputs.keys() <= set(states.values()) and not (named or all(map(is_state, states))):
            return None  # more likely, the data lacks one of the model's real inputs
        return Stream(states, {name: _zeros(inputs[name]) for name in states})

    def steps(self, run: Callable[[Feed], Feed], recording: Feed) -> Iterator[Feed]:
        """Yield the model's feed at each step, with the state that it has by then."""
        state = self.initial
        for chunks in zip(*recording.values(), strict=True):
            yield (feed := {**dict(zip(recording, map(np.asarray, chunks), strict=True)), **state})
            outputs = run(feed)
            state = {name: outputs[output] for name, output in self.states.items()}


def is_state(name: str) -> bool:
    return bool(_STATE.search(name.lower()))


def _fits(state: ir.Value, output: ir.Value) -> bool:
    if not isinstance(state.type, ir.TensorType) or state.dtype != output.dtype or not state.shape:
        return False
    if output.shape is None:
        return True
    pairs = zip(sizes_of(state), sizes_of(output), strict=False)
    return len(state.shape) == len(output.shape) and all(None in p or p[0] == p[1] for p in pairs)


def _stem(name: str) -> list[str]:
    """Return a name's words, but for those that tell before from after: h0, h_in and hn are h."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", re.sub(r"^([hc])[0n]$", r"\1", name))
    return [word.removesuffix("s") for word in map(str.lower, words) if not _TENSE.fullmatch(word)]


def _paired(options: dict[str, list[str]], pairs: dict[str, str]) -> dict[str, str]:
    """Pair by name, then where one output alone is named as a state, and then where one is left."""
    tests: Sequence[Callable[[str, str], bool]] = (
        lambda state, output: _stem(state) == _stem(output) != [],
        lambda _, output: is_state(output),
        lambda *_: True,
    )
    for test in tests:
        free = {
            state: [x for x in own if x not in pairs.values() and test(state, x)]
            for state, own in options.items()
            if state not in pairs
        }
        wanted = [output for own in free.values() for output in own]
        pairs |= {x: own[0] for x, own in free.items() if len(own) == 1 == wanted.count(own[0])}
    for state in (state for state in options if state not in pairs):
        raise InputError(
            f"The data has no '{state}', and {listed(repr(x) for x in options[state])} could feed"
            f" it. Give the data that input or, if it is a state, --state {state}=OUTPUT."
        )
    return pairs


def _zeros(state: ir.Value) -> Array:
    """An open axis is the batch, unless its name says that it grows."""
    assert state.dtype is not None and state.shape is not None
    shape = [
        size
        if (size := fixed_size(dim)) is not None
        else int(not re.search("past|cache", str(dim)))
        for dim in state.shape
    ]
    return np.zeros(shape, state.dtype.numpy())
