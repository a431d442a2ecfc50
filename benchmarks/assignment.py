"""How often `qwright check` puts a node where the real back end puts it.

python -m benchmarks.assignment [qnn] [webgpu] [MODEL]...
"""

import logging
import re
import sys
from collections import Counter

import numpy as np
import onnx

import qwright
from benchmarks import harness, models, qnn, samples
from tests import backends

TARGETS = ("qnn", "webgpu")
FLOAT = ("minilm", "resnet50", "distilbert", "dinov2")
QUANTIZED = ("minilm_int8", "resnet50_qdq")
TOKENS = 64


def feed_for(model):
    """One sample is enough: where a node runs does not depend on its range."""
    names = [value.name for value in onnx.load(model, load_external_data=False).graph.input]
    if "input_ids" not in names:
        return {names[0]: next(iter(samples.photos(1, seed=0)[0].values()))}
    place = np.arange(TOKENS)[None]
    known = {"input_ids": 1000 + place, "attention_mask": (place < 48).astype(np.int64)}
    return {name: known.get(name, 0 * place) for name in names}


def ort_default(model, feeds, out):
    from onnxruntime import quantization as q

    waiting = iter(feeds)

    class Reader(q.CalibrationDataReader):
        def get_next(self):
            return next(waiting, None)

    q.quantize_static(model, out, Reader())


RIVALS = {
    "ORT's QNN recipe": lambda model, feeds, out: qnn.with_ort(model, feeds, out, bits=16),
    "ORT's static defaults": ort_default,
}


def versions(name):
    """The model at fixed dims, and what the rivals make of it. Each is built once."""
    source = models.ALL[name]()
    folder, feed = source.parent / "assignment", feed_for(source)
    folder.mkdir(exist_ok=True)
    if not (fixed := folder / "fixed.onnx").exists():
        qnn.fixed(source, feed, fixed)
    yield "as it is", fixed
    for index, (label, recipe) in enumerate(RIVALS.items() if name in FLOAT else ()):
        if not (out := folder / f"rival{index}.onnx").exists():
            recipe(fixed, [feed], out)
        yield label, out


def real_places(path, target):
    """Each node that the runtime lists: its name, its operator, and whether it is on the CPU."""
    parts = backends.assignment(backends.session(path, target))
    return [(*node, p.on_cpu) for p in parts for node in zip(p.names, p.operators, strict=True)]


def origin(name):
    """The runtime adds to the name of a node that it copies or replaces."""
    return re.sub(r"(_token_\d+|/duplicated|/MatMulAddFusion|/\w+Fusion/?)+$", "", name)


def compare(path, places, found):
    """Over the model's nodes that the runtime lists, or that `check` puts on the CPU.

    The runtime makes some nodes anew, under fresh names. One such node on the CPU stands in for
    one of the same operator that `check` put there and that the runtime no longer lists.
    """
    own = {n.name: n.op_type for n in onnx.load(path, load_external_data=False).graph.node}
    said = {name for group in found.fallbacks for name in group.nodes}
    real, added = {}, Counter()
    for name, operator, on_cpu in places:
        name = name if name in own else origin(name)
        if name in own and (operator != "Transpose" or own[name] == operator):
            real[name] = real.get(name, False) or on_cpu
        else:
            added[operator] += on_cpu
    unlisted = Counter(own.get(name) for name in said - real.keys())
    wrong = Counter(own[name] for name, on_cpu in real.items() if on_cpu != (name in said))
    return len(real) + unlisted.total(), wrong + (unlisted - added), (unlisted & added).total()


def rows(target, names):
    total = missed = 0
    for name in names:
        for label, path in versions(name):
            found = qwright.check(path, target=target).check
            try:
                places = real_places(path, target)
            except Exception:
                yield [name, label, "", "", "", "", f"{found.verdict} / fails"]
                continue
            count, wrong, renamed = compare(path, places, found)
            total, missed = total + count, missed + wrong.total()
            for operator, times in wrong.most_common():
                print(f"{name}, {label}: {times} {operator} misplaced", file=sys.stderr)
            on_cpu = sum(place[2] for place in places)
            verdicts = " / ".join(
                "split" if any_ else "whole" for any_ in (found.fallbacks, on_cpu)
            )
            yield [
                name,
                label,
                count,
                f"{1 - wrong.total() / count:.1%}",
                on_cpu,
                renamed,
                verdicts,
            ]
    yield ["all", "", total, f"{1 - missed / max(total, 1):.2%}", "", "", ""]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    harness.print_setting("onnxruntime-qnn", "onnxruntime-ep-webgpu")
    chosen = [name for name in sys.argv[1:] if name not in TARGETS] or [*FLOAT, *QUANTIZED]
    headers = ["version", "nodes", "agree", "on the CPU", "renamed", "check / back end"]
    for target in [name for name in TARGETS if name in sys.argv] or TARGETS:
        harness.print_table([f"on {target}", *headers], rows(target, chosen))
