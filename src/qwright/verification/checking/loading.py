"""Ask ONNX Runtime whether it loads a model on the CPU, which no table knows in full."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.names import Names
from qwright.graph.operators import is_understood
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import all_nodes, graphs_under, subgraphs, values_of
from qwright.report import Problem
from qwright.runtime.session import RunError, Session
from qwright.targets.rows import Effect

_LEFT_OUT_FROM = 1 << 16  # bytes
_LOADED_WHOLE_UP_TO = 1 << 28


def load_failure(skeleton: Skeleton, written: Callable[[Skeleton], Path]) -> Problem | None:
    """Return why the runtime refuses the model, unless that is a custom operator's library.

    Finding the kernels takes neither the weights nor the optimizer. A refusal is confirmed with
    both, since they may remove the node, though a big model's weights stay out.
    """
    outline = written(_without_weights(skeleton))
    try:
        Session(outline, optimized=False, threads=1)
    except RunError:
        is_small = sum(weight.nbytes for weight in skeleton.weights) <= _LOADED_WHOLE_UP_TO
        try:
            Session(written(skeleton) if is_small else outline, optimized=True, threads=1)
        except RunError as error:
            if not _blames_custom_operator(skeleton.model(), str(error)):
                reason = f"ONNX Runtime does not load it: {error}"
                return Problem(Effect.FAILS.value, "the model", reason, None, [])
    return None


def _blames_custom_operator(model: ir.Model, message: str) -> bool:
    plain = (node for node in all_nodes(model) if not subgraphs(node))
    return any(n.op_type in message and not is_understood(n, model.functions) for n in plain)


def _without_weights(skeleton: Skeleton) -> Skeleton:
    """Return the model with an input in place of each big constant."""
    model = skeleton.model()
    names, main = Names(model), model.graph
    for value in [value for graph in graphs_under(main) for value in values_of(graph)]:
        tensor = value.const_value if value.is_initializer() else constant_tensor(value)
        if tensor is None or tensor.dtype == ir.DataType.STRING or value.is_graph_output():
            continue
        if tensor.nbytes < _LEFT_OUT_FROM or (graph := value.graph) is None:
            continue
        if not value.is_graph_input():
            main.inputs.append(ir.val(names.fresh("weight"), tensor.dtype, tensor.shape.numpy()))
            value.replace_all_uses_with(main.inputs[-1])
        if (node := value.producer()) is not None:
            graph.remove(node)
        else:
            del graph.initializers[str(value.name)]
    return Skeleton.of(model)
