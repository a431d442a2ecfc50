"""What ONNX Runtime's work costs on x86, with and without VNNI."""

from dataclasses import fields, replace

from qwright.targets.costs import Costs

# As `benchmarks/costs.py` fits them on an AMD Zen 3, with AVX2.
WITHOUT_VNNI = Costs(
    channel_block=8,
    node=41_000,
    weight=4.2,
    output=6,
    packing=13,
    integer_node=120_000,
    integer_multiply_add=0.49,
    integer_weight=0.9,
    integer_output=12.5,
    blocked_multiply_add=1.4,
    blocked_byte=0.5,
    block=15,
    conv_multiply_add=1.05,
    conv_weight=3.3,
    conv_output=8.4,
    narrow_multiply_add=1.2,
    depthwise_multiply_add=1.9,
    unfolding=5.3,
    integer_conv_multiply_add=0.48,
    integer_conv_output=8.2,
    integer_tap=1.5,
    integer_depthwise_multiply_add=2.35,
    unaligned_depthwise_multiply_add=3.9,
    integer_unfolding=19,
    integer_group=1700,
    recurrent_multiply_add=3.3,
    integer_recurrent_multiply_add=0.94,
    integer_step=29_000,
    gate=57,
    elementwise=10.7,
    integer_elementwise=8.3,
    transcendental=49,
    normalization=29,
    skip_normalization=290,
    softmax=23.5,
    find_range=5.9,
    quantize=15.7,
    dequantize=6.9,
    transpose=22,
    byte_transpose=3.6,
    reorder=10,
)

_WIDE_KERNELS = ("multiply_add", "conv_multiply_add", "narrow_multiply_add")
_SLOWER_BESIDE_AVX512 = 1.5

# Derived, not fitted. AVX-512 speeds float products up more than anything else, so the rest costs
# more of them. That factor and the integer prices are set to match whole models' times on a Xeon.
WITH_VNNI = replace(
    Costs(
        channel_block=16,
        **{
            field.name: getattr(WITHOUT_VNNI, field.name)
            * (1 if field.name in _WIDE_KERNELS else _SLOWER_BESIDE_AVX512)
            for field in fields(Costs)
            if field.type is float
        },
    ),
    integer_multiply_add=0.31,
    integer_conv_multiply_add=0.31,
    blocked_multiply_add=0.55,
    block=30,
)
