"""What each target runs and what that costs, as tables."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from qwright.report import unknown_name


class Scheme(enum.StrEnum):
    """A way to run one operator. Each value names the change in a report."""

    DYNAMIC_INT8 = "int8-dynamic"  # int8 weights; the input's range is found at run time
    STATIC_INT8 = "int8-static"  # int8 weights; the input's range was measured on samples
    INT8_WEIGHT = "int8-weight"  # the weight is stored as int8, and the layer computes in float
    INT8_TABLE = "int8-table"  # an int8 table, of which only the rows read are dequantized
    BLOCKED = "blocked"  # a scale for each block of the weight; the input stays in float
    BLOCKED_TABLE = "blocked-table"


@dataclass(frozen=True)
class ElementCosts:
    """The time of a pass over one element of a tensor, in float multiply-adds of a MatMul."""

    scale: float = 12
    find_range: float = 6
    leave_codes: float = 160  # between codes and float, with a convolution's change of layout


@dataclass(frozen=True)
class Target:
    name: str
    checked_against: str
    # The time that an operator takes in each scheme that runs, as a share of its time in float.
    costs: Mapping[tuple[str, Scheme], float]
    element_costs: ElementCosts = ElementCosts()
    # Integer kernels take uint8 activations; int8 ones leave an operator in float.
    wants_unsigned_activations: bool = False
    # A node is only fused with DQ nodes that nothing else reads.
    wants_node_units: bool = False
    # The largest sum of two neighbouring int8 weights that every kernel multiplies without
    # overflow. x86 without VNNI adds uint8 x int8 products in pairs, and saturates at 16 bits.
    weight_pair_limit: int | None = None
    # It runs MatMulNBits and GatherBlockQuantized. Without them, a blocked DQ gives the weight.
    has_block_kernels: bool = False
    block_sizes: tuple[int, ...] = (16, 32, 64, 128, 256)
    # Of MatMulNBits: 4 lets it quantize its input to int8, a block at a time.
    accuracy_level: int = 4
    halves: tuple[str, ...] = ("fp16",)

    def runs_faster(self, operator: str, scheme: Scheme) -> bool:
        return self.costs.get((operator, scheme), float("inf")) <= 1


# Between x86 with VNNI and x86 without. `benchmarks/costs.py` measures them on the machine at hand.
_ONNX_RUNTIME_CPU_COSTS = {
    **{
        (name, s): 0.45
        for name in ("MatMul", "Gemm")
        for s in (Scheme.DYNAMIC_INT8, Scheme.STATIC_INT8)
    },
    **{(name, Scheme.INT8_WEIGHT): 1.0 for name in ("MatMul", "Gemm", "Conv", "ConvTranspose")},
    ("Conv", Scheme.STATIC_INT8): 0.45,
    ("Gather", Scheme.INT8_TABLE): 1.0,
    **{(name, Scheme.BLOCKED): 0.8 for name in ("MatMul", "Gemm")},
    ("Gather", Scheme.BLOCKED_TABLE): 1.0,
}

TARGETS = {
    target.name: target
    for target in (
        Target(
            "onnx",
            "onnx 1.24",
            _ONNX_RUNTIME_CPU_COSTS,
            weight_pair_limit=128,
            halves=("fp16", "bf16"),
        ),
        Target(
            "cpu",
            "onnxruntime 1.32",
            _ONNX_RUNTIME_CPU_COSTS,
            wants_unsigned_activations=True,
            wants_node_units=True,
            weight_pair_limit=128,
            has_block_kernels=True,
        ),
    )
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise unknown_name("target", name, TARGETS)
    return TARGETS[name]
