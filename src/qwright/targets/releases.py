"""Since which release ONNX Runtime runs what, on an x86-64 CPU. A release is its minor number.

`benchmarks/releases.py` holds all of this against the real releases, and writes `KERNELS_FILE`
from their registries of kernels.
"""

import functools
import json
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from qwright.graph.operators import MICROSOFT

OLDEST, NEWEST = 16, 32  # of those that were tried
KERNELS_FILE = Path(__file__).with_name("release_kernels.json")

IR_VERSIONS = dict.fromkeys(range(3, 10), OLDEST) | {10: 18, 11: 23, 12: 24, 13: 24, 14: 32}
OPSETS = {
    "": dict.fromkeys(range(7, 20), OLDEST)
    | {20: 17, 21: 18, 22: 21, 23: 23, 24: 24, 25: 24, 26: 25, 27: 32, 28: 32},
    "ai.onnx.ml": {1: OLDEST, 2: OLDEST, 3: OLDEST, 4: 17, 5: 18},
    MICROSOFT: {1: OLDEST},
}

# A node's features are its attributes ("bits", "bits=4") and the inputs and outputs that it has
# ("in3", "in3:uint8", "out1"). "odd_blocks" is a table whose rows may have an odd number of blocks.
# A key names the features that together need a release.
Needs = Mapping[str, int | None]


def _always(features: str) -> dict[str, int | None]:
    return dict.fromkeys(features.split(), OLDEST)


def _inputs(count: int) -> dict[str, int | None]:
    return {f"in{index}": OLDEST for index in range(count)}


_ATTENTION = "num_heads scale mask_filter_value"
_CONTRIB: dict[str, Needs] = {
    "MatMulNBits": _inputs(3)
    | _always("K N block_size accuracy_level bits=4 in3:uint8")
    | {"bits=8": 23, "bits=2": 24, "in3:float": 18, "in5": 19}
    | {"in0:float16 accuracy_level=4": 20, "in0:float16 bits=2": 28},
    "GatherBlockQuantized": _always("in0:uint8 in1 in2 in3")
    | _always("block_size gather_axis quantize_axis odd_blocks")
    | {"bits=4": 23, "bits=8": 23, "bits=2": 27}
    | {"odd_blocks in3 bits=4": 27},
    "QuantizeLinear": _inputs(3) | _always("axis"),
    "DequantizeLinear": _inputs(3) | _always("axis"),
    "DynamicQuantizeLSTM": _inputs(12) | _always("hidden_size direction out1 out2"),
    "QAttention": _inputs(7) | _always(f"{_ATTENTION} unidirectional"),
    "Attention": _inputs(4) | _always(f"{_ATTENTION} unidirectional qkv_hidden_sizes"),
    "MultiHeadAttention": _inputs(8)
    | _always(f"{_ATTENTION} out1 out2")
    | {"unidirectional": 17, "in5": 20},  # a bias that is the same for each head
    "GroupQueryAttention": _inputs(9)
    | _always("num_heads kv_num_heads scale do_rotary rotary_interleaved out1 out2")
    | {"softcap": 20, "local_window_size": 24},
    "RotaryEmbedding": _inputs(4) | _always("interleaved num_heads rotary_embedding_dim"),
    "SkipLayerNormalization": _inputs(5) | _always("epsilon out3") | {"in0:float16": 21},
    "SkipSimplifiedLayerNormalization": _inputs(4)
    | _always("epsilon")
    | {"in0:float16": 21, "in3": 21, "out3": OLDEST},
    "EmbedLayerNormalization": _inputs(8) | _always("epsilon out1"),
    "Gelu": _inputs(1),
    "FastGelu": _inputs(2),
    "BiasGelu": _inputs(2),
    "QuickGelu": _inputs(1) | _always("alpha"),
    "FusedMatMul": _inputs(2) | _always("alpha transA transB transBatchA=0 transBatchB=0"),
    "QGemm": _inputs(9) | _always("alpha transA transB"),
    "QLinearAdd": _inputs(8),
    "QLinearMul": _inputs(8),
    "QLinearSigmoid": _inputs(5),
    "QLinearLeakyRelu": _inputs(5) | _always("alpha"),
    "QLinearGlobalAveragePool": _inputs(5) | _always("channels_last"),
}
CONTRIB = {f"{MICROSOFT}.{name}": needs for name, needs in _CONTRIB.items()}
"""Their schemas grow without a new version, so a feature that is not listed is not known."""

# What a standard operator's kernel refused or computed otherwise at first. None: not known.
_STANDARD: dict[str, Needs] = {
    "Attention": {"in0": 28},
    "ConvInteger": {"in3": None},
    "DFT": {"inverse=1 onesided=1": 27},
    "GridSample": {"in0": 17},
    "MaxUnpool": {"in2": None},
    "ReverseSequence": {"in0": 28},
    "RotaryEmbedding": {"rotary_embedding_dim": 24},
    **{name: {"ceil_mode=1": 21} for name in ("AveragePool", "MaxPool")},
    **{name: {"block_size": 19} for name in ("DequantizeLinear", "QuantizeLinear")},
    **{name: {"layout=1": None} for name in ("GRU", "LSTM", "RNN")},
}
# Operators without a kernel, which the runtime expands into others. For float32 and float16.
_EXPANDED = {"HardSwish": OLDEST, "Mish": OLDEST}


def first_release(operator: str, version: int, features: Set[str]) -> int | None:
    """Return the release from which every one runs such a node, or None if that is not known.

    `version` is the opset in which the node's schema begins.
    """
    needs = CONTRIB.get(operator) or _STANDARD.get(operator, {})
    met = {key: release for key, release in needs.items() if features >= set(key.split())}
    if operator in CONTRIB and not _names(features) <= {"out0", *_names(met.keys())}:
        return None
    if "bits=4" in needs and "bits" not in features:  # which had no default, or did not exist
        return None
    found = [_first_kernel(operator, version, features), *met.values()]
    return None if None in found else max(filter(None, found))


def _names(features: Set[str]) -> set[str]:
    return {each.partition("=")[0].partition(":")[0] for each in features if " " not in each}


def _first_kernel(operator: str, version: int, features: Set[str]) -> int | None:
    kernels = _kernels().get(operator, {})
    kernel = next((k for versions, k in kernels.items() if str(version) in versions.split()), None)
    if kernel is None:
        return _EXPANDED.get(operator) if features & {"in0:float", "in0:float16"} else None
    newest: int = kernel["since"]
    for slot, _, dtype in (feature.partition(":") for feature in features):
        if dtype and (kernel.get(slot) or (slot in kernel and dtype == "undefined")):
            # The runtime computes float16 in float32 where it must.
            fitting = {dtype, "float"} if dtype == "float16" else {dtype}
            found = [int(r) for r, names in kernel[slot].items() if fitting & set(names.split())]
            if not found:
                return None
            newest = max(newest, min(found))
    return newest


@functools.cache
def _kernels() -> Any:
    return json.loads(KERNELS_FILE.read_bytes())
