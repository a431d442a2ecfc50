"""Reports built by hand, of any size and with any names."""

import dataclasses
import math
import random
from html.parser import HTMLParser

from qwright import report as r

MARKUP = '</title></svg><img src="x.png" onerror="window.hit=1"><script>window.hit=1</script>&amp;'
HOSTILE = f"{MARKUP}\x00\x1b[31m\u202eevil\ud800"


def layers(count, *, bad=None):
    """Every layer has 35 to 55 dB of its own, but for `bad`, which has 3 dB."""
    rng, noise, found = random.Random(0), 0.0, []
    for index in range(count):
        own = 3.0 if index == bad else rng.uniform(35, 55)
        inherited = -10 * math.log10(noise) if noise else math.inf
        noise += 10 ** (-own / 10)
        node = f"/encoder/layer.{index}/output/dense/MatMul"
        figures = -10 * math.log10(noise), own, inherited, own + 9, own + 0.6, own + 4
        found.append(r.LayerError(node, "MatMul", f"{node}_output_0", *figures, f"^{node}$"))
        noise *= rng.uniform(0.7, 1.0)
    worst = sorted(range(count), key=lambda index: found[index].own_db)[:10]
    bell = [int(2e5 * math.exp(-(((n - 40) / 7) ** 2))) + (n % 17 == 0) for n in range(128)]
    histograms = [
        r.TensorHistogram(found[worst[0]].tensor, -10, 22, bell, -3.1, 4.2, 0.0042),
        r.TensorHistogram("spoiled", -10, 22, bell, -400, 700, 0),
        r.TensorHistogram("dynamic", 0, 0.032, bell[40:], None, None, 0),
        r.TensorHistogram("constant", 1, 1, [500], 0, 1, 0),
    ]
    return r.LayerReport(found, worst, 3, 16, histograms, found[worst[0]].keep)


def search(**fields):
    trials = [
        r.Trial(n, 23_000_000 + n * 900_000, 0.31 + n / 40, db, meets_goal=db >= 24, chosen=n == 6)
        for n, db in ((0, 17.5), (16, 33.0), (8, 26.1), (4, 22.4), (6, 24.6), (5, 21.9))
    ]
    return dataclasses.replace(r.SearchReport(24, None, None, "speed", 32, trials), **fields)


def check():
    stay = r.Problem("falls-back", "Erf", "qnn has no such operator", None, ["erf1", "erf2"])
    mend = "qwright optimize MODEL -o OUT --dim batch=1"
    slow = r.Problem("slow", "Reshape", "its shape is not fixed", mend, ["reshape"])
    stored = {"int8": 22_000_000, "float32": 900_000}
    return r.CheckReport("split", "QNN 2.7", stored, 10**9, 0.9, 0, 99, [60, 7, 30], [stay], [slow])


def plain(command="quantize", **fields):
    before = r.ModelSummary("model.onnx", 90_400_000, 323, {"MatMul": 48, "Add": 80}, 14.2)
    after = r.ModelSummary("out.onnx", 28_400_000, 391, {"MatMulInteger": 42, "Add": 80}, 6.31)
    outputs = [r.OutputError("logits", False, 24.3, 0.99812, 0.0731)]
    record = r.Verification(r.Status.MEASURED, r.Fidelity.LOSSY, "data", 64, outputs)
    return dataclasses.replace(r.Report(command, "cpu", before, after, record), **fields)


def full(count=20, *, bad=7):
    """Every section that `quantize` can have."""
    report = plain(
        target="qnn",
        layers=layers(count, bad=bad),
        search=search(),
        check=check(),
        changes=[r.Change("fold_constants", r.Fidelity.EXACT, 12)],
        declined=[r.Decline("fuse_gelu", "its input is read twice", list(map(str, range(count))))],
        warnings=["The CPU is left 2 nodes. `qwright check --target qnn` says why."],
        notes=["Eight samples were kept back."],
        interface=[r.InterfaceChange("x", "input", "uint8", 0.003921568859368563, 3, None)],
        steps=[r.StepRecord("optimize", cached=True), r.StepRecord("quantize")],
    )
    record = report.verification
    record.on_cpu = dataclasses.replace(record, outputs=[r.OutputError("logits", False, 25, 1, 1)])
    record.backend = r.BackendRun("qnn", "the NPU simulator", 97, {"Erf": 2})
    record.language = r.PredictionError("logits", 512, 0.0123, 0.953, 21.5, 22.25)
    return report


def shapes(count=3):
    tensors = [r.TensorInfo(f"t{n}", "float32", ["batch", None, 4]) for n in range(count)]
    edges = [r.TensorInfo("x", "float32", ["batch"])], [r.TensorInfo("y", "int64", None)]
    doubts = [r.Finding("batch == 1", ["add"])], [r.Finding("no rule for Custom", ["custom"])]
    return plain("shapes", target=None, shapes=r.ShapeReport(*edges, tensors, count - 1, *doubts))


def with_each(value, kind, change):
    """A copy of a record, with every `str` or every `float` in it changed."""
    if dataclasses.is_dataclass(value):
        fixed = ("command", "effect", "role")  # which qwright chooses
        fields = {k: with_each(v, kind, change) for k, v in vars(value).items() if k not in fixed}
        return dataclasses.replace(value, **fields)
    if isinstance(value, list):
        return [with_each(item, kind, change) for item in value]
    if isinstance(value, dict):
        return {with_each(key, kind, change): item for key, item in value.items()}
    return change(value) if type(value) is kind else value


class Node:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.children = tag, attributes, []

    @property
    def text(self):
        return "".join(c if isinstance(c, str) else c.text for c in self.children)

    def all(self, selector=""):
        """By tag, or by `.class`."""
        found = []
        for child in self.children:
            if isinstance(child, Node):
                classes = [f".{name}" for name in child.attributes.get("class", "").split()]
                found += [child] * (selector in ("", child.tag, *classes)) + child.all(selector)
        return found

    def section(self, title):
        (found,) = (s for s in self.all("section") if s.children[0].text == title)
        return found

    def texts(self, selector):
        return [node.text for node in self.all(selector)]


class _Parser(HTMLParser):
    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(node := Node(tag, dict(attributes)))
        self.open += [node] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def parsed(page):
    parser = _Parser()
    parser.open = [Node("", {})]
    parser.feed(page.encode().decode())  # it must be fit to write
    (root,) = parser.open
    return root
