"""The schemes that each group of layers may have, from the cheapest to float."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from qwright.quantization.calibration.candidates import Candidate
from qwright.quantization.layerwise.eligibility import UNOBSERVED, kernels_for
from qwright.quantization.layerwise.evidence import Evidence
from qwright.quantization.plan import FLOAT_ARITHMETIC_FOR_THE_GOAL, Choice, Plan
from qwright.quantization.schemes import Scheme, fast_8_bit_blocks
from qwright.quantization.settings import Settings
from qwright.targets import Kernel

Group = Sequence[Choice]  # for layers that change together

_FAST_2_BIT_BLOCKS = (32, 64, 128)


def groups_of(plan: Plan) -> Iterator[Group]:
    """Yield the layers that share a node, a weight, or an input that is quantized once."""

    def ties(choice: Choice) -> Iterator[Hashable]:
        layer = choice.layer
        yield layer.stored
        if choice.is_integer_product:
            yield choice.node
            if not layer.window:
                yield layer.input, layer.weight.rows

    members: dict[Hashable, list[Choice]] = defaultdict(list)
    for choice in plan.converted():
        for tie in ties(choice):
            members[tie].append(choice)
    seen: set[Choice] = set()
    for first in (choice for choice in plan.converted() if choice not in seen):
        seen.add(first)
        group = [first]
        for choice in group:  # which grows
            for other in (other for tie in ties(choice) for other in members.pop(tie, ())):
                group += [other] * (other not in seen)
                seen.add(other)
        yield group


def options_for(group: Group, evidence: Evidence, settings: Settings) -> list[Group]:
    """Return every way to run a group. The last is float."""
    options: list[Group] = [[centred(choice, evidence) for choice in group]]
    if evidence.candidates or (settings.has_data and not settings.blocks):
        options = list(_fitted(group, evidence, settings))
    options += _finer(options[-1], settings)
    if any(choice.is_integer_product for choice in options[0]):
        options += _in_8_bit_blocks(options[0], evidence, settings)
        options.append(with_float_arithmetic(options[0]))
    return [*options, [choice.in_float() for choice in group]]


def _finer(group: Group, settings: Settings) -> Iterator[Group]:
    """Yield the group in each format with less error: shorter blocks, or more bits."""
    while any(choice.scheme.wider() != choice.scheme for choice in group):
        forms = [form for choice in group if (form := choice.scheme.blocks)]
        if settings.blocks and len(forms) == len(group):
            if any(form.size > settings.blocks.size for form in forms):
                yield [choice.with_blocks(size=settings.blocks.size) for choice in group]
            if settings.may_use_6_bits and all(map(_may_have_6_bits, group)):
                yield [choice.with_blocks(bits=6) for choice in group]
        group = [replace(choice, scheme=choice.scheme.wider()) for choice in group]
        yield group


def _may_have_6_bits(choice: Choice) -> bool:
    form, is_float32 = choice.scheme.blocks, choice.layer.matrix.dtype == ir.DataType.FLOAT
    has_block_kernel = choice.scheme.kernel in (Kernel.BLOCKED, Kernel.BLOCKED_TABLE)
    is_fast = form is not None and form.size in _FAST_2_BIT_BLOCKS and form.bits == 4
    return is_fast and has_block_kernel and is_float32


def may_use_8_bit_blocks(plan: Plan, settings: Settings) -> bool:
    integer = (choice.layer for choice in plan.choices if choice.is_integer_product)
    return settings.mixes_in_blocks and any(fast_8_bit_blocks(x.inner_size) for x in integer)


def has_kernel(group: Group) -> bool:
    """Return whether any of its layers multiplies with something other than float."""
    blocked = (c.scheme.kernel is Kernel.BLOCKED and not c.refusal for c in group)
    return any(blocked) or any(choice.is_integer_product for choice in group)


def with_float_arithmetic(group: Group, why: str = FLOAT_ARITHMETIC_FOR_THE_GOAL) -> list[Choice]:
    return [c.with_float_arithmetic(why) if c.is_integer_product else c for c in group]


def centred(choice: Choice, evidence: Evidence) -> Choice:
    """Take a steady input's mean out, which would set its range and magnify the weights' error."""
    if choice.scheme.kernel is not Kernel.BLOCKED:
        return choice
    if choice.layer in evidence.inputs:
        return replace(choice, shift=_candidate(choice, evidence, Kernel.BLOCKED, False).shift)
    hessian = evidence.hessians.get(choice.layer)
    return replace(choice, shift=hessian.mean) if hessian and hessian.is_steady else choice


def _fitted(group: Group, evidence: Evidence, settings: Settings) -> Iterator[list[Choice]]:
    """Yield the group with each kind of range that the settings allow, smoothed or not."""
    products = [c for c in group if c.layer in evidence.inputs and not c.layer.window]
    kernels = {Kernel.DYNAMIC_INT8: not settings.is_static_only}
    kernels[Kernel.STATIC_INT8] = (
        settings.has_data
        and settings.ranges != "dynamic"
        and all(Kernel.STATIC_INT8 in kernels_for(choice.layer, settings) for choice in products)
    )
    variants = {
        tuple(_candidate(choice, evidence, kernel, smoothed) for choice in products): None
        for kernel, is_allowed in kernels.items()
        for smoothed in (True, False)[: 1 + settings.has_data]
        if is_allowed
    }
    for variant in variants:
        chosen = dict(zip(products, variant, strict=True))
        yield [_treated(choice, chosen.get(choice), evidence) for choice in group]


def _candidate(choice: Choice, evidence: Evidence, kernel: Kernel, smoothed: bool) -> Candidate:
    alike = (x for x in evidence.candidates[evidence.inputs[choice.layer]] if x.kernel is kernel)
    return min(alike, key=lambda candidate: (candidate.smoothing is not None) != smoothed)


def _treated(choice: Choice, candidate: Candidate | None, evidence: Evidence) -> Choice:
    if candidate is None:
        lacks_range = choice.scheme.kernel is Kernel.STATIC_INT8 and choice.input_params is None
        return choice.with_float_arithmetic(UNOBSERVED) if lacks_range else choice
    return replace(
        choice,
        scheme=Scheme.of(candidate.kernel),
        smoothing=candidate.smoothing,
        input_params=candidate.params,
        shift=candidate.shift,
    )


def _in_8_bit_blocks(
    group: Group, evidence: Evidence, settings: Settings
) -> Iterator[list[Choice]]:
    """Yield the group as 8-bit MatMulNBits, which outliers hardly hurt, if that is fast."""
    if not settings.mixes_in_blocks:
        return
    found = []
    for choice in group:
        kernels = kernels_for(choice.layer, settings) & {Kernel.BLOCKED, Kernel.BLOCKED_TABLE}
        if not (kernels and (form := fast_8_bit_blocks(choice.layer.inner_size))):
            return
        found.append(centred(choice.with_scheme(Scheme.of(kernels.pop(), form)), evidence))
    yield found
