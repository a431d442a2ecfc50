"""Put a DQ before each input of a node and a Q after each output."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import DQ, Q, operator, required
from qwright.graph.store import WeightStore
from qwright.graph.weights import alias
from qwright.kernels.formats import FLOAT32, Array
from qwright.kernels.params import QuantParams
from qwright.quantization.ranges import grid_for
from qwright.quantization.rounding import bias_codes
from qwright.quantization.settings import Settings
from qwright.quantization.shielding import keep_in_float
from qwright.quantization.weights import RoundedWeight
from qwright.quantization.whole.plan import WholePlan
from qwright.quantization.whole.units import KEEPS_GRID
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import add_quantizer

# These multiply by their second input, which has 8 bits at most, and add their third as int32.
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_WITH_GAIN = ("LayerNormalization", "InstanceNormalization", "BatchNormalization")


def emit_whole(
    plan: WholePlan,
    rounded: Mapping[ir.Node, RoundedWeight],
    edit: Editor,
    settings: Settings,
    store: WeightStore,
) -> None:
    emitter = _Emitter(plan, rounded, edit, settings, store)
    originals = {
        node: (list(node.inputs), plan.units.data_inputs(node)) for node in plan.units.results
    }
    for node, (inputs, places) in originals.items():
        emitter.wrap(node, inputs, places)
    edit.flush()
    for node in plan.units.refusals:
        keep_in_float(node, edit)


class _Emitter:
    def __init__(
        self,
        plan: WholePlan,
        rounded: Mapping[ir.Node, RoundedWeight],
        edit: Editor,
        settings: Settings,
        store: WeightStore,
    ) -> None:
        self._plan, self._rounded, self._edit = plan, rounded, edit
        self._settings, self._store = settings, store
        # A tensor's first codes are those that its node writes.
        self._codes: dict[ir.Value, dict[QuantParams, ir.Value]] = {}
        self._constants: dict[tuple[ir.Value, QuantParams], tuple[ir.Value, QuantParams]] = {}
        self._weights: dict[RoundedWeight, list[tuple[ir.Value, QuantParams]]] = {}

    def wrap(self, node: ir.Node, originals: list[ir.Value | None], places: list[int]) -> None:
        plan, edit, name = self._plan, self._edit, operator(node)
        inputs, grids, changes = list(node.inputs), dict[int, QuantParams](), dict[str, None]()
        for index in places:
            value = originals[index]
            assert value is not None
            if node in plan.choices and index == 1:
                inputs[1:] = self._weight_and_bias(node, grids[0])
                changes["transB"] = None
                break
            is_second = index == 1 and name in (*_PRODUCTS, *_WITH_GAIN)
            width = 8 if is_second else plan.width(node)
            if (array := constant(value)) is None:
                grids[index] = plan.grids[plan.units.root[value], width]
                codes = self._activation(node, value, required(node, index), grids[index])
            elif index == 2 and name in (*_PRODUCTS, *_WITH_GAIN):
                codes, grids[index] = self._bias(node, array, grids[0].scale * grids[1].scale)
            else:
                codes, grids[index] = self._constant(node, value, array, width)
            inputs[index] = add_quantizer(node, DQ, codes, grids[index], edit)
        twin, results = edit.copy(node, node, inputs, **changes), plan.units.results[node]
        last = results[0].producer() if results else node
        assert last is not None
        for old, new in list(zip(last.outputs, twin.outputs, strict=False)):
            if old in results:
                grid = plan.grids[plan.units.root[old], plan.width(node)]
                codes = add_quantizer(node, Q, new, grid, edit)
                self._codes[old] = {grid: codes}
                new = add_quantizer(node, DQ, codes, grid, edit)
            if old.name:
                edit.replace(old, new)

    def _activation(
        self, reader: ir.Node, original: ir.Value, real: ir.Value, grid: QuantParams
    ) -> ir.Value:
        """Codes on another grid than the written ones come from a DQ and a Q of their own."""
        known = self._codes.setdefault(original, {})
        if grid not in known:
            if original in self._plan.units.writer:
                written, codes = next(iter(known.items()))
                real = add_quantizer(reader, DQ, codes, written, self._edit)
            known[grid] = add_quantizer(reader, Q, real, grid, self._edit)
        return known[grid]

    def _constant(
        self, node: ir.Node, value: ir.Value, array: Array, width: int
    ) -> tuple[ir.Value, QuantParams]:
        if operator(node) in KEEPS_GRID:
            grid = self._plan.grids[self._plan.units.results[node][0], width]
        else:
            finite = array[np.isfinite(array)]
            ends = float(finite.min(initial=0)), float(finite.max(initial=0))
            grid = grid_for(*ends, f"{self._settings.activations.rstrip('168')}{width}")
        if (value, grid) not in self._constants:
            tensor = self._store.keep(np.asarray(grid.quantize(array)))
            name = f"{value.name}_{grid.storage.name}"
            self._constants[value, grid] = self._edit.constant(node, tensor, name), grid
        return self._constants[value, grid]

    def _weight_and_bias(self, node: ir.Node, given: QuantParams) -> list[ir.Value]:
        layer, rounded = self._plan.choices[node].layer, self._rounded[node]
        if rounded not in self._weights:
            tensor, zeros = alias(rounded.codes), np.zeros(rounded.scale.shape, np.int8)
            grid = QuantParams(rounded.scale, zeros, 0 if layer.kernel else 1)
            stored = [(self._edit.constant(node, tensor, f"{layer.stored.name}_int8"), grid)]
            if rounded.bias is not None:
                stored.append(self._bias(node, rounded.bias, given.scale * rounded.scale))
            self._weights[rounded] = stored
        return [add_quantizer(node, DQ, *each, self._edit) for each in self._weights[rounded]]

    def _bias(self, node: ir.Node, bias: Array, step: Array) -> tuple[ir.Value, QuantParams]:
        codes = bias_codes(bias, step)
        grid = QuantParams(np.asarray(step, FLOAT32), np.zeros(np.shape(step), np.int32), 0)
        return self._edit.constant(node, codes, f"{node.outputs[0].name}_bias"), grid
