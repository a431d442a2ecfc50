"""Put a DQ before each input of a node and a Q after each output."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import DQ, Q, operator, required
from qwright.graph.weights import deferred
from qwright.kernels.params import QuantParams
from qwright.quantization.calibration.ranges import params_for_range
from qwright.quantization.emission.emitter import Emitter
from qwright.quantization.emission.per_channel import int32_bias
from qwright.quantization.emission.shielding import keep_in_float
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.settings import Settings
from qwright.quantization.static_qdq.units import KEEPS_SCALE, Units
from qwright.rewrite.quantizers import add_quantizer

# These multiply by their second input, which has 8 bits at most, and add their third as int32.
_MULTIPLY_AND_ADD = (
    *("Conv", "ConvTranspose", "MatMul", "Gemm"),
    *("LayerNormalization", "InstanceNormalization", "BatchNormalization"),
)


class QdqEmitter:
    """`params` has each root's scale and zero point, at either number of bits."""

    def __init__(
        self,
        emitter: Emitter,
        units: Units,
        params: Mapping[tuple[ir.Value, int], QuantParams],
        settings: Settings,
    ) -> None:
        self._emitter, self._edit, self._units = emitter, emitter.edit, units
        self._params, self._settings = params, settings
        # A tensor's first quantized form is the one that its node writes.
        self._quantized: dict[ir.Value, dict[QuantParams, ir.Value]] = {}

    def emit(self, plan: Plan) -> None:
        units, choices = self._units, {choice.node: choice for choice in plan.converted()}
        originals = {node: (list(node.inputs), units.data_inputs(node)) for node in units.results}
        others = [c for c in plan.choices if c.own_layer and c.node not in units.results]
        self._emitter.emit(Plan(others), {})
        for node, (inputs, slots) in originals.items():
            self._wrap(choices[node], inputs, slots)
        self._edit.flush()
        for node in units.refusals:
            keep_in_float(node, self._edit)

    def _wrap(self, choice: Choice, originals: list[ir.Value | None], slots: list[int]) -> None:
        edit, units, node, bits = (
            self._edit,
            self._units,
            choice.node,
            choice.scheme.activation_bits,
        )
        inputs, params, changes = list(node.inputs), dict[int, QuantParams](), dict[str, None]()
        multiplies = operator(node) in _MULTIPLY_AND_ADD
        for slot in slots:
            value, own_bits = originals[slot], 8 if multiplies and slot == 1 else bits
            assert value is not None
            if choice.own_layer and slot == 1:
                inputs[1:], changes["transB"] = self._emitter.int8.behind_dq(choice), None
                break
            if constant_tensor(value) is None:
                params[slot] = self._params[units.root[value], own_bits]
                quantized = self._activation(node, value, required(node, slot), params[slot])
            elif multiplies and slot == 2 and (bias := constant(value)) is not None:
                inputs[slot] = int32_bias(node, bias, params[0].scale * params[1].scale, edit)
                continue
            else:
                quantized, params[slot] = self._constant(node, value, own_bits)
            inputs[slot] = add_quantizer(node, DQ, quantized, params[slot], edit)
        copy, results = edit.copy(node, node, inputs, **changes), units.results[node]
        last = results[0].producer() if results else node
        assert last is not None
        for old, new in list(zip(last.outputs, copy.outputs, strict=False)):
            if old in results:
                own = self._params[units.root[old], bits]
                self._quantized[old] = {own: add_quantizer(node, Q, new, own, edit)}
                new = add_quantizer(node, DQ, self._quantized[old][own], own, edit)
            if old.name:
                edit.replace(old, new)

    def _activation(
        self, reader: ir.Node, original: ir.Value, real: ir.Value, params: QuantParams
    ) -> ir.Value:
        """Another scale than the written one takes a DQ and a Q of its own."""
        known = self._quantized.setdefault(original, {})
        if params not in known:
            if original in self._units.writer:
                written, quantized = next(iter(known.items()))
                real = add_quantizer(reader, DQ, quantized, written, self._edit)
            known[params] = add_quantizer(reader, Q, real, params, self._edit)
        return known[params]

    def _constant(self, node: ir.Node, value: ir.Value, bits: int) -> tuple[ir.Value, QuantParams]:
        tensor = constant_tensor(value)
        assert tensor is not None
        if operator(node) in KEEPS_SCALE:
            params = self._params[self._units.results[node][0], bits]
        else:
            finite = (array := tensor.numpy())[np.isfinite(array)]
            ends = float(finite.min(initial=0)), float(finite.max(initial=0))
            params = params_for_range(*ends, f"{self._settings.activations.rstrip('168')}{bits}")

        def store() -> ir.Value:
            dtype, shape = ir.DataType.from_numpy(params.storage), tensor.shape.numpy()
            quantized = deferred(lambda: np.asarray(params.quantize(tensor.numpy())), dtype, shape)
            return self._edit.constant(node, quantized, f"{value.name}_{params.storage.name}")

        return self._emitter.once((value, params), store), params
