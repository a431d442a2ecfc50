"""Any runtime that follows the standard, and ONNX Runtime on a CPU."""

from qwright.targets.costs import Scheme
from qwright.targets.target import Target

# Between x86 with VNNI and x86 without. `benchmarks/costs.py` measures them on the machine at hand.
_COSTS = {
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

ONNX = Target("onnx", "onnx 1.24", _COSTS, weight_pair_limit=128, halves=("fp16", "bf16"))

CPU = Target(
    "cpu",
    "onnxruntime 1.32",
    _COSTS,
    wants_unsigned_activations=True,
    wants_node_units=True,
    weight_pair_limit=128,
    has_block_kernels=True,
    fuses_node_units=True,
)
