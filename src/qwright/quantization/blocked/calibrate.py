"""Observe a part of the model, round its weights, forget its moments, and go on to the next."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.names import Names
from qwright.graph.store import WeightStore
from qwright.quantization.blocked.probes import Probes, judged_outputs, source_of
from qwright.quantization.blocked.weights import BlockedWeight, round_blocks
from qwright.quantization.blocked.widths import choose_widths
from qwright.quantization.layers import Layer
from qwright.quantization.observe import Observer, parts_of
from qwright.quantization.plan import Choice, Plan, observable_layers
from qwright.quantization.rounding import Feedback
from qwright.quantization.samples import Samples
from qwright.quantization.settings import Settings
from qwright.quantization.statistics import Moments
from qwright.quantization.workers import spread
from qwright.report import progress
from qwright.runtime.decoder import Decoder
from qwright.runtime.session import Feed

_DAMPING = 0.2
# By effort: the tokens on which each layer of a language model is probed.
_PROBED_TOKENS = {"low": 0, "normal": 32, "high": 128}
_ROWS_PER_PROBED_TOKEN = 2000  # over all layers. Not every model's samples can be cut short.


def calibrate_blocks(
    plan: Plan,
    model: ir.Model,
    settings: Settings,
    samples: Samples,
    scratch: Path,
    store: WeightStore,
) -> Plan:
    Names(model)
    observable = set(observable_layers(model, [choice.layer for choice in plan.converted()]))
    choices = {c.layer: c for c in plan.converted() if c.layer in observable}
    products = [layer for layer in choices if layer.node.op_type != "Gather"]
    feed = _probe_sample(model, settings, samples)
    probed = list(choices.values()) if feed is not None else []
    parts = parts_of(
        model,
        products,
        scratch,
        watched=[*map(source_of, probed), *judged_outputs(model)],
        nudged=[choice.layer for choice in probed],
    )
    observer = Observer(model, parts, [], products, samples, levels_rows=True)
    most_rows = _ROWS_PER_PROBED_TOKEN * _PROBED_TOKENS[settings.effort]
    probes = None if feed is None else Probes(model, parts, probed, feed, most_rows)
    rounded: dict[Hashable, BlockedWeight] = {}
    for part in parts:
        _round_observed(observer.pass_through(part), choices, rounded, store)
        if probes:
            probes.pass_through(part, rounded)
        part.release()
    return replace(choose_widths(plan, probes.harm if probes else None), rounded=rounded)


def _probe_sample(model: ir.Model, settings: Settings, samples: Samples) -> Feed | None:
    """None where there is nothing to gain."""
    tokens, form = _PROBED_TOKENS[settings.effort], settings.blocks
    if not tokens or form is None or form.bits == 8 or not judged_outputs(model):
        return None
    feed = max(samples.judges(), key=lambda feed: sum(map(np.size, feed.values())))
    return decoder.shortened(feed, tokens) if (decoder := Decoder.of(model)) else feed


def _round_observed(
    moments: dict[Layer, Moments],
    choices: Mapping[Layer, Choice],
    rounded: dict[Hashable, BlockedWeight],
    store: WeightStore,
) -> None:
    """A weight that several parts read is rounded for the first in which a sample reaches it."""
    readers: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in moments:
        if choices[layer].rounding_key not in rounded:
            readers[layer.weight_key].append(layer)
    by_inputs: dict[tuple[Moments, ...], list[Choice]] = defaultdict(list)  # as query, key, value
    for layers in readers.values():
        by_inputs[tuple(dict.fromkeys(map(moments.pop, layers)))].append(choices[layers[0]])

    def round_alike(inputs: tuple[Moments, ...]) -> None:
        form = by_inputs[inputs][0].blocks
        assert form is not None
        second = sum((sums.sums()[1] for sums in inputs[1:]), inputs[0].sums()[1])
        feedback = Feedback.of(second, form.size, _DAMPING)
        for choice in by_inputs[inputs]:
            progress(f"Rounding {choice.layer.stored.name}")
            # The moments are gone when the widths are chosen. Only 8 bits can do without them.
            for each in (form, form.wider()) if form.bits == 2 else (form,):
                key = choice.layer.weight_key, each
                rounded[key] = round_blocks(choice.layer, each, store, feedback)

    spread(round_alike, sorted(by_inputs, key=lambda inputs: -by_inputs[inputs][0].layer.size))
