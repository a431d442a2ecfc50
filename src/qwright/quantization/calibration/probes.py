"""The errors whose effect is measured: that of quantizing a tensor, or of rounding a weight."""

import numpy as np
import onnx_ir as ir

from qwright.graph.walk import first_output
from qwright.kernels.formats import Array
from qwright.quantization.algorithms import rtn
from qwright.quantization.calibration.activations import Activation
from qwright.quantization.calibration.cache import fingerprint
from qwright.quantization.calibration.candidates import Candidate
from qwright.quantization.calibration.sensitivity import Probe
from qwright.quantization.plan import Choice
from qwright.quantization.quantized_weight import QuantizedWeight
from qwright.runtime.parts import Nudge


def activation_probe(activation: Activation, candidate: Candidate) -> Probe:
    """Return the probe that quantizes a tensor with a static range, for those that would see it."""
    value, params, smoothing = activation.value, candidate.params, candidate.smoothing
    assert params is not None and params.code_range is not None
    lowest, highest = (end - int(params.zero_point) for end in params.code_range)
    dtype = activation.readers[0].matrix.dtype if activation.readers else ir.DataType.FLOAT

    def error(tensor: Array) -> Array:
        step = params.scale
        if smoothing is not None:
            step = step * activation.rows.along_channels(smoothing, tensor.shape)
        return np.asarray(np.rint(tensor / step).clip(lowest, highest) * step - tensor)

    if activation.writer is not None:
        nudges = [Nudge(str(value.name), None, dtype)]
    else:
        readers = [(layer.node, layer.weight.rows_slot) for layer in activation.readers]
        uses = value.uses() if activation.is_shared else readers
        nudges = [Nudge(first_output(node), slot, dtype) for node, slot in uses]
    name = fingerprint(nudges, params.scale, params.zero_point, smoothing)
    return Probe(name, nudges, error, str(value.name), activation.rows)


def weight_probe(choice: Choice, weight: QuantizedWeight) -> Probe:
    """Return the probe that rounds one layer's weight.

    The error goes to the layer's output where it can, since a weight that stays constant is faster.
    """
    layer, matrix, rows = choice.layer, choice.layer.matrix, choice.layer.weight.rows

    def in_weight(_: Array) -> Array:
        return matrix.arranged(weight.dequantized(slice(None)) - matrix.read(), layer.order)

    def in_rows_read(table_rows: Array) -> Array:
        error = rtn.rounding_error(table_rows.reshape(-1, layer.inner_size).T, weight.blocks)
        return error.T.reshape(table_rows.shape)

    def in_product(tensor: Array) -> Array:
        assert rows is not None
        given = rows.channels_last(tensor) - (0 if choice.shift is None else choice.shift)
        parts = [given @ weight.dequantized(some) for some in matrix.column_slices()]
        return np.asarray(
            (np.concatenate(parts, axis=-1) - matrix.times(given)) * layer.weight.gain
        )

    name = fingerprint(layer.number, weight.scales.numpy(), choice.shift)
    if not layer.weight.gives_output:
        nudge = Nudge(layer.name, layer.weight.slot, matrix.dtype, matrix.sizes(layer.order))
        return Probe(name, [nudge], in_weight)
    error = in_rows_read if rows is None else in_product
    return Probe(name, [Nudge(layer.name, None, matrix.dtype)], error, str(layer.input.name))
