"""Observe a part of the model, round its weights, forget its moments, and go on to the next."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.names import Names
from qwright.graph.store import WeightStore
from qwright.quantization.blocked.probes import Probes, source_of
from qwright.quantization.blocked.weights import BlockedWeight, Centre, round_blocks
from qwright.quantization.layers import Layer
from qwright.quantization.observe import Observer, parts_of
from qwright.quantization.plan import Choice, Plan, observable_layers
from qwright.quantization.rounding import Feedback
from qwright.quantization.samples import Samples
from qwright.quantization.settings import Settings
from qwright.quantization.statistics import Moments
from qwright.quantization.workers import farm
from qwright.report import progress
from qwright.runtime.decoder import Decoder
from qwright.runtime.parts import Part
from qwright.runtime.session import Feed

_DAMPING = 0.2
_STEADY = 0.8  # an input whose mean holds this share of its energy is centred
# By effort: the tokens on which each layer of a language model is probed.
_PROBED_TOKENS = {"low": 0, "normal": 32, "high": 128}
_ROWS_PER_PROBED_TOKEN = 2000  # over all layers. Not every model's samples can be cut short.

Rounded = dict[Hashable, BlockedWeight]  # by `Choice.rounding_key`
Harm = Mapping[Hashable, float]  # at the outputs, by `Layer.weight_key`


def calibrate_blocks(
    plan: Plan,
    model: ir.Model,
    settings: Settings,
    samples: Samples,
    scratch: Path,
    store: WeightStore,
) -> tuple[Rounded, Harm]:
    choices = {choice.layer: choice for choice in _observable(plan, model)}
    products = [layer for layer in choices if layer.node.op_type != "Gather"]
    tokens, form = _PROBED_TOKENS[settings.effort], settings.blocks
    can_widen = tokens and form and form.bits < 8 and _can_probe(samples)
    probed = list(choices.values()) if can_widen else []
    parts = _parts(model, products, probed, scratch)
    observer = Observer(parts, [], products, samples, levels_rows=True)
    feed = _probe_sample(model, samples, tokens or 1)
    probes = Probes(samples.judge, parts, probed, feed, _ROWS_PER_PROBED_TOKEN * tokens)
    rounded: Rounded = {}
    for part in parts:
        for key, weight in _round_observed(observer.pass_through(part), choices, rounded):
            rounded[key] = weight.kept_in(store)
        if probed:
            probes.pass_through(part, rounded)
        part.release()
    return rounded, probes.harm


def measure_harm(
    plan: Plan, model: ir.Model, rounded: Rounded, samples: Samples, scratch: Path
) -> Harm:
    """Where calibration has not, whatever it costs."""
    probed = _observable(plan, model) if _can_probe(samples) else []
    parts = _parts(model, [], probed, scratch)
    feed = _probe_sample(model, samples, _PROBED_TOKENS["normal"])
    probes = Probes(samples.judge, parts, probed, feed, math.inf)
    for part in parts:
        probes.pass_through(part, rounded)
        part.release()
    return probes.harm


def _can_probe(samples: Samples) -> bool:
    """The probes share their parts with calibration, which must see any noise."""
    return bool(samples.judge.loss_outputs) and not samples.judge.silences_noise


def _observable(plan: Plan, model: ir.Model) -> list[Choice]:
    Names(model)
    layers = set(observable_layers(model, [choice.layer for choice in plan.converted()]))
    return [choice for choice in plan.converted() if choice.layer in layers]


def _parts(
    model: ir.Model, with_moments: Sequence[Layer], probed: Sequence[Choice], scratch: Path
) -> list[Part]:
    watched = list(map(source_of, probed))
    return parts_of(model, with_moments, scratch, watched, [choice.layer for choice in probed])


def _probe_sample(model: ir.Model, samples: Samples, tokens: int) -> Feed:
    """Return the sample with the most values that count, cut short if it is text."""
    signature = samples.judge.signature

    def size(feed: Feed) -> float:
        masks = (signature.kept_positions(mask, feed) for mask in signature.masks)
        share = min((float(kept.mean()) for kept in masks if kept is not None), default=1)
        return share * sum(map(np.size, feed.values()))

    feed = max(samples.feeds, key=size)
    return decoder.shortened(feed, tokens) if (decoder := Decoder.of(model, signature)) else feed


def _round_observed(
    moments: dict[Layer, Moments], choices: Mapping[Layer, Choice], rounded: Rounded
) -> Iterator[tuple[Hashable, BlockedWeight]]:
    """A weight that several parts read is rounded for the first in which a sample reaches it."""
    readers: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in moments:
        if choices[layer].rounding_key not in rounded:
            readers[layer.weight_key].append(layer)
    by_inputs: dict[tuple[Moments, ...], list[Choice]] = defaultdict(list)  # as query, key, value
    for layers in readers.values():
        by_inputs[tuple(dict.fromkeys(map(moments.pop, layers)))].append(choices[layers[0]])
    jobs = sorted(by_inputs.items(), key=lambda job: -job[1][0].layer.size)
    for (_, alike), results in zip(jobs, farm(_round_alike, jobs), strict=True):
        for choice, weights in zip(alike, results, strict=True):
            progress(f"Rounding {choice.layer.stored.name}")
            yield from (((choice.layer.weight_key, each.format), each) for each in weights)


def _round_alike(job: tuple[Sequence[Moments], Sequence[Choice]]) -> list[list[BlockedWeight]]:
    inputs, choices = job
    form = choices[0].blocks
    assert form is not None
    total, second = (
        reduce(np.add, parts) for parts in zip(*(m.sums() for m in inputs), strict=True)
    )
    mean = total / sum(moments.rows for moments in inputs)
    # Such a mean would set the range of the kernel's int8 input, and magnify the weights' error.
    if is_steady := _STEADY * np.trace(second, dtype=float) < total.astype(float) @ mean:
        second = second - np.outer(total, mean)
    feedback = Feedback.of(second, form.size, _DAMPING)
    # The moments are gone when the widths are chosen. Only 8 bits can do without them.
    forms = (form, form.wider()) if form.bits == 2 else (form,)

    def rounded(layer: Layer) -> list[BlockedWeight]:
        centre = Centre.of(layer, mean) if is_steady else None
        return [replace(round_blocks(layer, each, feedback), centre=centre) for each in forms]

    return [rounded(choice.layer) for choice in choices]
