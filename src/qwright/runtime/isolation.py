"""Run a model in a process of its own, where the runtime may die without taking ours along."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import operator
from qwright.graph.walk import all_nodes
from qwright.runtime.interruption import interruptibly, stopped_by
from qwright.runtime.session import Feed, RunError, Session
from qwright.shapes import Shapes

_TRAPPING = (ir.DataType.INT32, ir.DataType.INT64)  # narrower ones are divided as int32


def may_trap(model: ir.Model, shapes: Callable[[], Shapes]) -> bool:
    """Return whether the model may divide the lowest integer by -1, which is SIGFPE on x86."""
    return any(
        ((values := constant(divisor)) is None or (values == -1).any())
        and shapes()[divisor].dtype in _TRAPPING
        for node in all_nodes(model)
        if operator(node) == "Div"
        for divisor in filter(None, node.inputs[1:])
    )


class IsolatedSession:
    """A `Session` whose death is a `RunError`."""

    def __init__(self, model: Path, *, optimized: bool) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        weakref.finalize(self, _end, process)
        interruptibly(lambda: self._ask((model, optimized)))

    def run(self, feed: Feed) -> dict[str, Any]:
        outputs: dict[str, Any] = interruptibly(lambda: self._ask(feed))
        return outputs

    def _ask(self, request: object) -> Any:
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        with stopped_by(process.kill):
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                answer = pickle.load(process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                status = process.wait()
                cause = signal.strsignal(-status) if status < 0 else f"status {status}"
                answer = f"it ended the process that ran it ({cause})"
        if isinstance(answer, str):
            raise RunError(answer)
        return answer


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _serve() -> None:
    """Load a model, and then run it on each feed. An answer that is text is an error."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    session = None
    while True:  # until it is killed, or its input ends
        request = pickle.load(requests)
        answer: object = None
        try:
            if session is None:
                session = Session(request[0], optimized=request[1])
            else:
                answer = session.run(request)
        except RunError as error:
            answer = str(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
