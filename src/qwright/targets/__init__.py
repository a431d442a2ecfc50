"""What each target runs and what that costs, as tables."""

from qwright.report import unknown_name
from qwright.targets.costs import Kernel
from qwright.targets.cpu import CPU, ONNX
from qwright.targets.qnn import QNN
from qwright.targets.target import Target
from qwright.targets.webgpu import WEBGPU

__all__ = ["TARGETS", "Kernel", "Target", "target_named"]

TARGETS = {target.name: target for target in (ONNX, CPU, QNN, WEBGPU)}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise unknown_name("target", name, TARGETS)
    return TARGETS[name]
