"""Where in a model its error comes from, as `compare --layers` finds it."""

from dataclasses import dataclass, field


@dataclass
class TensorHistogram:
    """The original's values at a quantizer, beside the range that the quantizer covers."""

    tensor: str
    start: float  # the bins have equal widths, from here to `stop`
    stop: float
    counts: list[int]
    low: float | None  # None where the range is found at run time
    high: float | None
    clipped_share: float  # of the values


@dataclass
class LayerError:
    """Each figure in dB is the original tensor's power over one kind of noise: lower is worse."""

    node: str  # in the original
    operator: str
    tensor: str
    total_db: float  # all that differs at this tensor
    own_db: float  # what the layer adds
    inherited_db: float  # what the original layer makes of the error in its inputs
    clipping_db: float | None = None  # of the layer's static quantizers, if it has any
    rounding_db: float | None = None
    output_db: float | None = None  # what its own error alone leaves of the model's outputs
    keep: str | None = None  # the pattern for `--keep`
    loss: float | None = None  # that its own error alone causes, by which layers are ranked


@dataclass
class LayerReport:
    layers: list[LayerError]  # in the order in which they run
    worst: list[int]  # indices into `layers`, a plainly broken one first, then by harm
    unmatched: int  # float tensors of the original that have no twin
    samples: int
    histograms: list[TensorHistogram] = field(default_factory=list)  # the worst first
    keep: str | None = None  # the `--keep` that would help most
