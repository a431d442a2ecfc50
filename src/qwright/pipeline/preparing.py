"""What `quantize` does first for a GPU."""

import onnx_ir as ir

from qwright.graph.opset import opset_of
from qwright.pipeline.job import Job
from qwright.pipeline.optimizing import rules_for
from qwright.quantization.layers import CONVOLUTIONS, find_layers
from qwright.quantization.settings import Settings
from qwright.report import Change, InputError, progress
from qwright.rewrite.driver import rewrite
from qwright.shapes import with_opset
from qwright.targets import Target

# ONNX Runtime would fuse a spelled-out norm with the Casts around it, into a mix of types that
# has no shader. These rules get there first, from these opsets.
_NORM_OPSETS = {"fuse-layer-norm": 17, "fuse-rms-norm": 23}


def simplify(job: Job, target: Target, notes: list[str]) -> list[Change]:
    """Apply the target's rules to `job.model`, at an opset in which its norms are one node each."""
    progress("Applying the rules")
    rules, opset = rules_for(target), opset_of(job.model)
    history = rewrite(job.model, rules, target)
    needed = max((_NORM_OPSETS.get(one.rule, 0) for one in history.declines()), default=0)
    if needed > opset:
        notes.append(f"The opset was raised from {opset} to {needed} for fused norms.")
        job.model = with_opset(job.model, needed)
        history.fired += rewrite(job.model, rules, target).fired
    return history.changes()


def format_warnings(model: ir.Model, settings: Settings) -> list[str]:
    """Where only weights are quantized, in blocks, a convolutional model gains little."""
    if settings.half or not settings.target.quantizes_only_weights:
        return []
    layers = {layer.stored: layer for layer in find_layers(model)}.values()
    left = sum(layer.size for layer in layers if layer.node.op_type in CONVOLUTIONS)
    share = left / max(1, sum(layer.size for layer in layers))
    text = (
        f"Convolutions hold {share:.0%} of the weights, and the {settings.target.name} target has"
        " no integer kernel for them. Use --to fp16, which halves them."
    )
    if share == 1:
        raise InputError(text)
    return [text] if share > 0.5 else []
