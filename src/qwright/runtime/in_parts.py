"""Run a whole model that is too big to load."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qwright.graph.names import Names
from qwright.report import Progress
from qwright.runtime.parts import cut_into_parts, needed_after
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed


class InParts:
    """Each call loads every part once, so it pays to give all the feeds together."""

    def __init__(self, model: ir.Model, scratch: Path) -> None:
        Names(model)
        self._outputs = [str(value.name) for value in model.graph.outputs]
        self._parts = cut_into_parts(model, scratch, self._outputs, {})  # some may be constants
        self._needed = needed_after(self._parts, {}, self._outputs)

    def run(self, feed: Feed) -> dict[str, Any]:
        return next(self.run_all([feed]))

    def run_all(self, feeds: Sequence[Feed]) -> Iterator[dict[str, Any]]:
        """Between two parts, the samples wait on disk."""
        states, total = feeds, len(feeds) * sum(part.nbytes for part in self._parts)
        step = Progress("Running the original", total)
        for part in self._parts:
            following = (part.run(state, self._needed[part], ())[0] for state in states)
            states = Spool(step.counting(following, part.nbytes))
            part.release()
        for state in states:
            yield {name: state[name] for name in self._outputs}
