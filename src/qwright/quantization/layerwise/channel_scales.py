"""Give the blocked products of a plan AWQ's factors. Those that read one input share them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qwright.kernels.formats import Array
from qwright.quantization.algorithms import awq
from qwright.quantization.calibration.hessians import Hessian
from qwright.quantization.layers import Layer
from qwright.quantization.plan import Choice, Plan, sharing_weights
from qwright.quantization.workers import on_this_machine
from qwright.report import progress
from qwright.targets import Kernel

_COLUMNS_TRIED = 128  # of each weight


def with_channel_scales(plan: Plan, hessians: Mapping[Layer, Hessian]) -> Plan:
    """A shared weight, such as a tied table, takes none, since it is stored once."""
    sharing = sharing_weights([choice.layer for choice in plan.choices])
    readers: dict[Hessian, list[Choice]] = defaultdict(list)
    for choice in plan.converted():
        blocks, hessian = choice.scheme.blocks, hessians.get(choice.layer)
        is_narrow = choice.scheme.kernel is Kernel.BLOCKED and blocks and blocks.bits < 8
        if is_narrow and hessian and choice.node not in sharing:
            readers[hessian].append(choice)
    if not readers:
        return plan
    progress("Searching for channel scales")
    found = on_this_machine(lambda hessian: _factors(hessian, readers[hessian]), list(readers))
    return plan.with_choices(
        replace(choice, smoothing=factors)
        for own, factors in zip(readers.values(), found, strict=True)
        for choice in own
    )


def _factors(hessian: Hessian, readers: Sequence[Choice]) -> Array | None:
    first, tried = readers[0], []
    weight_energy = np.zeros(first.layer.inner_size)
    for matrix in (choice.layer.matrix for choice in readers):
        stride = -(-matrix.shape[1] // _COLUMNS_TRIED)
        for _, columns in matrix.by_columns():
            weight_energy += awq.row_energy(columns)
            tried.append(columns[:, ::stride].copy())
    assert first.scheme.blocks is not None
    input_energy = hessian.diagonal(centred=hessian.is_steady)
    factors = awq.search_factors(input_energy, weight_energy, np.hstack(tried), first.scheme.blocks)
    if factors is not None and first.layer.matrix.dtype != ir.DataType.FLOAT:
        return np.asarray(factors / factors.min())  # no float16 input may grow
    return factors
