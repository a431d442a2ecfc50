"""Fit a table of costs to this machine, and print it beside the cpu target's."""

import dataclasses
import time
from collections import defaultdict

import numpy as np
import onnx_ir as ir
from scipy.optimize import nnls

from benchmarks import cost_graphs, harness
from qwright.quantization.timing.graphs import graph_time
from qwright.quantization.timing.sizes import Sizes
from qwright.runtime.resizing import shapes_of
from qwright.targets.costs import Costs
from qwright.targets.x86 import WITH_VNNI, WITHOUT_VNNI

NAMES = [field.name for field in dataclasses.fields(Costs) if field.type is float]
ROUNDS = 15


def predicted(model, feed, costs):
    return graph_time(model.graph, Sizes(model, shapes_of(feed)), costs)


def amounts(graph, channel_block):
    """How much of each kind of work a graph has. Times are linear in the costs, so vectors pass."""
    units = Costs(channel_block=channel_block, **dict(zip(NAMES, np.eye(len(NAMES)), strict=True)))
    return predicted(ir.from_proto(graph.model), graph.feed, units)


def seconds(graphs):
    """The thread's time for each, in turns. A first run warms the caches."""
    sessions = [harness.session(graph.model.SerializeToString()) for graph in graphs]
    times = np.zeros((ROUNDS, len(graphs)))
    for turn, index in np.ndindex(times.shape):
        session, feed = sessions[index], graphs[index].feed
        session.run(None, feed)
        start = time.thread_time()
        session.run(None, feed)
        times[turn, index] = time.thread_time() - start
    return np.quantile(times, 0.25, axis=0)


def fit(work, times):
    """The seconds for each kind of work with the least relative error, and each graph's error."""
    relative = np.column_stack([work, np.ones(len(times))]) / times[:, None]  # with the call's own
    norms = np.linalg.norm(relative, axis=0)
    found = nnls(relative / norms, np.ones(len(times)))[0] / norms
    return dict(zip(NAMES, found, strict=False)), relative @ found - 1


if __name__ == "__main__":
    harness.print_setting()
    table = WITH_VNNI if harness.has_vnni() else WITHOUT_VNNI
    block = 16 if "avx512f" in harness.cpu_features() else 8
    graphs = cost_graphs.all_graphs()
    found, errors = fit(np.array([amounts(graph, block) for graph in graphs]), seconds(graphs))
    unit = found["multiply_add"]
    print(f"{len(graphs)} graphs. A float multiply-add takes {unit * 1e12:.1f} ps.\n")
    rows = [[name, f"{getattr(table, name):g}", f"{found[name] / unit:.3g}"] for name in NAMES]
    harness.print_table(["cost", "table", "fitted"], rows)
    by_kind = defaultdict(list)
    for graph, error in zip(graphs, errors, strict=True):
        by_kind[graph.kind].append(abs(error))
    rows = [[kind, len(x), f"{np.median(x):.0%}", f"{max(x):.0%}"] for kind, x in by_kind.items()]
    harness.print_table(["kind", "graphs", "median error", "worst"], rows)
