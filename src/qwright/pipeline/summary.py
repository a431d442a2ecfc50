"""What a report says of one model."""

from collections import Counter

from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import proto_graphs
from qwright.report import ModelSummary


def summarize(skeleton: Skeleton, path: str | None, size: int) -> ModelSummary:
    """Nodes in subgraphs and functions count. Constant nodes are data, and do not."""
    proto = skeleton.proto
    bodies = [graph.node for graph, _ in proto_graphs(proto)] + [f.node for f in proto.functions]
    counts = Counter(f"{n.domain}.{n.op_type}".lstrip(".") for body in bodies for n in body)
    del counts["Constant"]
    return ModelSummary(path, size, counts.total(), dict(counts.most_common()))
