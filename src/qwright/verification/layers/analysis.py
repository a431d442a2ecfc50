"""From two models and samples to the report."""

import itertools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import MOVES_DATA, Q, operator, required
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import label, nodes_under
from qwright.report import InputError, LayerError, LayerReport, progress
from qwright.runtime.session import Feed, RunError
from qwright.verification.judge import Judge
from qwright.verification.layers.harm import Harm, output_harm
from qwright.verification.layers.matching import match
from qwright.verification.layers.measuring import Layer, histograms, measure
from qwright.verification.layers.naming import KeepPatterns, has_weight, principals
from qwright.verification.layers.noise import decibels
from qwright.verification.layers.quantizers import DYNAMIC, shares
from qwright.verification.layers.side import Side
from qwright.verification.layers.tokens import with_same_tokens
from qwright.verification.layers.twins import Pair, Twins
from qwright.verification.layers.vetting import next_twins

_FLOAT_ROUNDING_DB = 100  # a layer with less error of its own adds none worth the name
_SUSPECTS, _SAMPLES_FOR_HARM = 24, 4  # each pair of which costs a run of the original
_OUT_OF_LINE_DB = 6  # more own error than any other layer has
_BROKEN_DB = 20  # which 8 bits, rightly used, stay above
_HARMLESS_DB = 20  # less harm than the most harmful layer does
_HISTOGRAMS = 6
_ONLY_MOVES = MOVES_DATA | {"Concat", "If"}


def layer_errors(
    original: Skeleton,
    result: Skeleton,
    feeds: Sequence[Feed],
    scratch: Path,
    judge: Judge | None = None,
) -> LayerReport:
    """Raises only `RunError`. The feeds are the original's. With no judge, the task is `tensor`."""
    judge = judge or Judge.without_task(original.model())
    if not feeds:
        raise RunError(ValueError("there is no sample to run"))
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as folder, np.errstate(all="ignore"):
            progress("Matching the models' tensors")
            original = with_same_tokens(original, result)
            sides = (Side(model, judge.signature, Path(folder)) for model in (original, result))
            pair = Pair(*(_surveyed(side, feeds[0]) for side in sides))
            return _report(pair, match(pair), feeds, judge)
    except (InputError, OSError) as error:
        raise RunError(error) from None


def _surveyed(side: Side, feed: Feed) -> Side:
    quantizers = (node for node in nodes_under(side.model.graph) if operator(node) in (Q, DYNAMIC))
    names = {str(v.name) for v in map(required, quantizers) if v not in side.constants}
    side.record([feed], names | {name for p in side.points for name in (p.head, p.tail)})
    return side


def _report(pair: Pair, twins: Twins, feeds: Sequence[Feed], judge: Judge) -> LayerReport:
    progress("Measuring each layer's error")
    layers, samples = measure(pair, twins, feeds)
    missed = (pair.original.tensors[0][name] for name in pair.points if name not in layers)
    unmatched = sum(array.size > 0 for array in missed)
    nodes, patterns = principals(twins), KeepPatterns(pair.original.model)
    noisy = [name for name, layer in layers.items() if layer.own_db < _FLOAT_ROUNDING_DB]
    noisy.sort(key=lambda name: layers[name].own_db)
    few = samples[:_SAMPLES_FOR_HARM]
    harm = output_harm(pair, twins, noisy[:_SUSPECTS], few, judge) if noisy else {}
    losses = {name: found.loss for name, found in harm.items()}
    noisy.sort(key=lambda n: (n not in harm, layers[n].noise.undoes_inherited, -losses.get(n, 0)))
    most_harmful = noisy[:1]
    broken = _out_of_line(layers, {name: decibels(1, x) for name, x in losses.items()})
    noisy.sort(key=lambda name: name != broken)
    listed = [
        name
        for name, node in nodes.items()
        if name in layers
        and (layers[name].noise.own or has_weight(node) or node.op_type not in _ONLY_MOVES)
    ]
    place = {name: index for index, name in enumerate(listed)}
    return LayerReport(
        [_record(layers[n], nodes[n], harm.get(n), patterns.of([nodes[n]])) for n in listed],
        [place[name] for name in noisy],
        unmatched,
        len(samples),
        list(
            itertools.islice(
                histograms(pair, map(layers.__getitem__, noisy), twins, samples), _HISTOGRAMS
            )
        ),
        patterns.of(_to_keep(layers[most_harmful[0]], twins, nodes)) if noisy else None,
    )


def _out_of_line(layers: Mapping[str, Layer], harm: Mapping[str, float]) -> str | None:
    """A layer that is plainly broken, though a sensitive one may do the outputs more harm."""
    own = {name: layers[name].own_db for name in harm if not layers[name].noise.undoes_inherited}
    match sorted(own, key=own.__getitem__):
        case [first, second, *_] if own[first] < min(own[second] - _OUT_OF_LINE_DB, _BROKEN_DB):
            return first if harm[first] < min(harm.values()) + _HARMLESS_DB else None
    return None


def _record(layer: Layer, node: ir.Node, harm: Harm | None, keep: str) -> LayerError:
    noise, parts = layer.noise, shares(layer.quantizers)
    clipping, rounding = (decibels(1, part) for part in parts) if parts else (None, None)
    return LayerError(
        label(node),
        node.op_type,
        layer.twin.original.tail,
        decibels(noise.signal, noise.total),
        layer.own_db,
        decibels(noise.signal, noise.inherited),
        clipping,
        rounding,
        harm and harm.output_db,
        keep,
        harm and harm.loss,
    )


def _to_keep(layer: Layer, twins: Twins, nodes: Mapping[str, ir.Node]) -> list[ir.Node]:
    """A tensor stays in float only if those that multiply it do, too."""
    point = layer.twin.original
    readers = next_twins(point, twins, lambda twin: twin.original.operator in MOVES_DATA)
    later = readers if layer.is_spoiled_by_output else ()
    return [nodes[point.tail], *filter(has_weight, (nodes[twin.original.tail] for twin in later))]
