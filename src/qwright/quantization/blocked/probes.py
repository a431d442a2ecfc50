"""Measure what rounding each weight alone does to the model's outputs, a part at a time."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from qwright.graph.operators import attribute, required
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.blocked.weights import BlockedWeight, nearest_values, round_blocks
from qwright.quantization.plan import Choice
from qwright.quantization.workers import spread
from qwright.report import counted, progress
from qwright.runtime.parts import Part, needed_after
from qwright.runtime.session import Feed
from qwright.verification.judge import Judge


def source_of(choice: Choice) -> str:
    """The tensor from which a layer's error is computed: its input, or the rows looked up."""
    node = choice.layer.node
    return str((node.outputs[0] if node.op_type == "Gather" else required(node)).name)


class Probes:
    """One sample goes through the parts as it is, and once more for each layer that it has passed,
    with that layer's rounding error added. So each part is loaded once for them all.

    If the layers' inputs have more than `most_rows` rows in all, nothing is measured.
    """

    def __init__(
        self,
        judge: Judge,
        parts: Sequence[Part],
        choices: Sequence[Choice],
        feed: Feed,
        most_rows: float,
    ) -> None:
        self._judge, self._feed, self._outputs = judge, feed, set(judge.loss_outputs)
        self._choices: dict[Part, Sequence[Choice]] = {
            p: [c for c in choices if c.layer.output in p.nudged] for p in parts
        }
        self._taps = {part: list(map(source_of, self._choices[part])) for part in parts}
        needed = needed_after(
            parts, {**self._taps, parts[-1]: [*self._taps[parts[-1]], *self._outputs]}
        )
        self._later = {part: later | self._outputs for part, later in needed.items()}
        self._plain, self._nudged = feed, dict[Choice, Feed]()
        self.harm: dict[Hashable, float] = {}
        self._most_rows = most_rows / max(1, len(choices))

    def pass_through(self, part: Part, rounded: Mapping[Hashable, BlockedWeight]) -> None:
        start, later = self._plain, self._later[part]
        self._plain, expected = part.run(start, later, self._taps[part])
        sources = {c: found[0] for c in self._choices[part] if (found := expected[source_of(c)])}
        rows = max((s.size // c.layer.inner_size for c, s in sources.items()), default=0)
        if rows > self._most_rows:
            self._choices = dict.fromkeys(self._choices, ())
            self._nudged, self.harm, sources = {}, {}, {}

        is_complete = self._outputs <= self._plain.keys()

        def advance(choice: Choice) -> tuple[Feed, float]:
            nudges = {}
            if choice in sources:
                nudges[choice.layer.output] = _error(choice, sources[choice], rounded)
            state, _ = part.run(self._nudged.get(choice, start), later, (), nudges)
            if is_complete:  # logits are big, and go as soon as they are judged
                comparison = self._judge.compare_for_loss(self._feed, self._plain, state)
                return {}, self._judge.measurement([comparison]).loss()
            return {name: _shared(value, self._plain.get(name)) for name, value in state.items()}, 0

        progress(f"Measuring the sensitivity of {counted(len(self._nudged), 'layer')}")
        probed = [*self._nudged, *sources]
        for choice, (state, harm) in zip(probed, spread(advance, probed), strict=True):
            key, self._nudged[choice] = choice.layer.weight_key, state
            self.harm[key] = self.harm.get(key, 0) + harm
        if is_complete:
            self._choices, self._nudged = dict.fromkeys(self._choices, ()), {}


def _error(choice: Choice, source: Array, rounded: Mapping[Hashable, BlockedWeight]) -> Array:
    layer, source = choice.layer, source.astype(FLOAT32)
    assert choice.blocks is not None
    if layer.node.op_type == "Gather":
        rows = source.reshape(-1, layer.inner_size)
        return np.reshape(nearest_values(rows.T, choice.blocks).T - rows, source.shape)
    weight = rounded.get(choice.rounding_key) or round_blocks(layer, choice.blocks)
    error: Array = weight.error_in(layer, source) * attribute(layer.node, "alpha", 1.0)
    return error


def _shared(value: object, plain: object) -> object:
    """Masks and positions are the same for every layer's copy, and need be kept only once."""
    is_same = isinstance(value, np.ndarray) and np.array_equal(value, np.asarray(plain))
    return plain if is_same else value
