"""`Signature`: what each of a model's inputs and outputs is for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import Array
from qwright.runtime.session import Feed
from qwright.runtime.signature.inputs import Input, InputRole, read_inputs
from qwright.runtime.signature.masks import Sense
from qwright.runtime.signature.outputs import Head, Output, OutputRole, read_outputs
from qwright.runtime.signature.padding import Padding, by_position, read_padding
from qwright.runtime.signature.positions import read_max_tokens

__all__ = ["Head", "Input", "InputRole", "Output", "OutputRole", "Sense", "Signature"]


@dataclass(frozen=True)
class Signature:
    """Plain data by name, so it holds for every version of the model, and can go to a worker."""

    inputs: Mapping[str, Input] = field(default_factory=dict)
    outputs: Mapping[str, Output] = field(default_factory=dict)
    padding: Mapping[str, Padding] = field(default_factory=dict)
    max_tokens: int | None = None  # that the graph can give positions to

    @staticmethod
    def of(model: ir.Model) -> "Signature":
        if model.functions:  # in which a mask's use may lie
            model = Skeleton.of(model).inlined_model()
        inputs = read_inputs(model)
        is_text = any(one.role is InputRole.IDS for one in inputs.values())
        return Signature(
            inputs,
            read_outputs(model, inputs),
            read_padding(model, inputs),
            read_max_tokens(model) if is_text else None,
        )

    def inputs_in(self, role: InputRole) -> list[str]:
        return [name for name, one in self.inputs.items() if one.role is role]

    def outputs_in(self, role: OutputRole) -> list[str]:
        return [name for name, one in self.outputs.items() if one.role is role]

    @property
    def masks(self) -> list[str]:
        """The inputs that can hide positions."""
        return [name for name, one in self.inputs.items() if one.sense is not None]

    def kept_positions(self, mask: str, feed: Feed) -> Array | None:
        """Return what one mask keeps, as [batch, positions], or None if it hides nothing."""
        sense, given = self.inputs[mask].sense, feed.get(mask)
        if sense is None or not isinstance(given, np.ndarray) or not given.size:
            return None
        if (kept := sense.kept(given)) is None or kept.all():
            return None
        return by_position(kept, of_pixels=bool(self.inputs_in(InputRole.IMAGE)))

    def kept(self, name: str, shape: tuple[int, ...], feed: Feed) -> Array | None:
        """Return where an input or output of this shape counts, or None if it does everywhere.

        The result has the same rank, and broadcasts against the tensor.
        """
        padding = self.padding.get(name)
        kept = self.kept_positions(padding.mask, feed) if padding else None
        return None if padding is None or kept is None else padding.spread(kept, shape)

    def kept_inside(self, positions: tuple[int, ...], feed: Feed) -> Array | None:
        """Return which rows of an inner tensor count, as a flat array, or None if all do.

        `positions` is its shape without the axis of channels.
        """
        has_cache = bool(self.inputs_in(InputRole.CACHE))
        for mask in self.masks:
            if (kept := self.kept_positions(mask, feed)) is None:
                continue
            if has_cache and len(positions) == 2 and not self.inputs_in(InputRole.ENCODER_STATE):
                kept = kept[:, -positions[1] :]
            if positions in (kept.shape, (kept.size,)):
                return kept.ravel()
            if positions == kept.shape[::-1]:
                return kept.T.ravel()
        return None
