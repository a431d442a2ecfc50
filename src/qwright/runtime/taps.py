"""Run a model with some of its inner tensors as outputs too."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.runtime.session import Session


def tapped_session(skeleton: Skeleton, names: Iterable[str], scratch: Path) -> Session:
    """The names are of tensors in the main graph. Those that are inputs are left to the feed."""
    proto = skeleton.copy_of_proto()
    graph = proto.graph
    given = {value.name for value in (*graph.input, *graph.output)}
    for name in dict.fromkeys(names):
        if name not in given:
            graph.output.add(name=name)
    path = Path(tempfile.mkdtemp(dir=scratch), "tapped.onnx")
    draft = Draft(Skeleton(proto, skeleton.weights), path, external=True)
    return Session(draft.written(), optimized=True, spins=False)
