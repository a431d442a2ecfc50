"""`Target`: all that the planner, the rules and the checker know of one place to run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from qwright.targets.costs import Costs, Kernel
from qwright.targets.rows import Limit, Row


@dataclass(frozen=True)
class Target:
    name: str
    checked_against: str
    kernels: Collection[tuple[str, Kernel]]  # that it runs, by operator
    # For each kind of processor that it may have. Without any, no kernel is faster than another.
    costs: Sequence[Costs] = ()
    # The costs are its own runtime's, so a kernel that they find slower than float is left out.
    trusts_costs: bool = False
    # Integer kernels take uint8 activations; int8 ones leave an operator in float.
    wants_unsigned_activations: bool = False
    # A node is only fused with DQ nodes that nothing else reads.
    wants_node_units: bool = False
    # The largest sum of two neighbouring int8 weights that every kernel multiplies without
    # overflow. x86 without VNNI adds uint8 x int8 products in pairs, and saturates at 16 bits.
    weight_pair_limit: int | None = None
    # It runs MatMulNBits and GatherBlockQuantized. Without them, a blocked DQ gives the weight.
    has_block_kernels: bool = False
    # Its 2-bit MatMulNBits is as fast as the 4-bit one, so the sum of both can give 6 bits.
    has_fast_2_bit_kernel: bool = False
    block_sizes: tuple[int, ...] = (16, 32, 64, 128, 256)
    # Of MatMulNBits: 4 lets it quantize its input to int8, a block at a time.
    accuracy_level: int = 4
    halves: tuple[str, ...] = ("fp16",)
    # By `graph.operators.operator`'s names.
    operators: Mapping[str, Row] = field(default_factory=dict)
    limits: tuple[Limit, ...] = ()  # on every operator
    # It takes what has a row, and leaves the rest to the CPU. Any other target runs every node.
    partitions: bool = False
    needs_fixed_shapes: bool = False
    # It compiles a node unit as one integer operator, and has no use for any other Q or DQ.
    quantizes_every_tensor: bool = False
    # A scale and zero point belong to the codes, so all their Q and DQ nodes must agree.
    binds_scale_to_codes: bool = False
    takes_contrib_quantizers: bool = False  # the Q and DQ of com.microsoft, by the standard rows
    newest_opset: int | None = None
    max_rank: int | None = None
    largest_file: int | None = None  # bytes
    largest_buffer: int | None = None
    # Its float16 products round their running sum, and lose too much past this many terms.
    longest_half_sum: int | None = None
    # It computes float32 nodes in float16, which the CPU's check does not imitate. Values
    # saturate at this.
    largest_float: float | None = None
    # It multiplies no integers, so int8 can only mean blocked weights.
    quantizes_only_weights: bool = False
    # The rules for whose sake `quantize` raises the opset.
    worth_an_opset: tuple[str, ...] = ()
    # Its MultiHeadAttention is faster than the operators that spell it out.
    has_attention_kernel: bool = False
    # Shapes that depend on the inputs' values cost it nothing, so padding can be left out.
    runs_any_shape: bool = False
    # GatherBlockQuantized refuses 4-bit zero points that end in the middle of a byte.
    wants_whole_zero_point_bytes: bool = False

    def runs(self, operator: str, kernel: Kernel) -> bool:
        return (operator, kernel) in self.kernels

    def takes(self, operator: str, dtype: str) -> bool:
        """Whether it runs the operator on plain tensors of this type."""
        row = self.operators.get(operator)
        return not self.partitions or (row is not None and dtype in row.types)

    def codes_for(self, operator: str) -> frozenset[str]:
        """The types of activation codes in which it runs the operator as a node unit."""
        row = self.operators.get(operator)
        return row.codes if row else frozenset()
