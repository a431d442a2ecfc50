"""Put a model's contents, placement and hazards together in one record."""

from collections.abc import Iterator

import onnx_ir as ir

from qwright.graph.operators import is_understood
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import subgraphs
from qwright.report import CheckReport, Problem
from qwright.targets import Target
from qwright.targets.cpu import CPU
from qwright.targets.rows import OPTIMIZE, Effect
from qwright.verification.checking.complaints import Complaint, grouped
from qwright.verification.checking.contents import Arithmetic, bytes_by_type, multiply_adds
from qwright.verification.checking.folding import Folded
from qwright.verification.checking.hazards import scale_hazards
from qwright.verification.checking.placement import Placement

_CUSTOM = Complaint(Effect.RISKY, "it loads only with the library that defines it")


def check_model(model: ir.Model, target: Target) -> CheckReport:
    """The model is not changed, nothing is run, and no big weight is read."""
    if model.functions:  # as the runtime does before all else
        model = Skeleton.of(model).inlined_model()
    placement = Placement(model, Folded(model), target)
    fallbacks = grouped(placement.fallbacks.items(), target)
    findings = [
        *_of_opset(model, target),
        *grouped([*placement.findings, *_hazards(placement)], target),
    ]
    work = multiply_adds(placement.sites.values())
    total = work.total()
    return CheckReport(
        _verdict(fallbacks, findings),
        target.checked_against,
        bytes_by_type(model),
        total,
        work[Arithmetic.INTEGER] / max(total, 1),
        work[Arithmetic.WEIGHT_ONLY] / max(total, 1),
        len(placement.sites),
        placement.partitions,
        fallbacks,
        findings,
    )


def _of_opset(model: ir.Model, target: Target) -> Iterator[Problem]:
    newest = (CPU if target.partitions else target).newest_opset  # the runtime is the same
    if newest is not None and model.opset_imports.get("", 0) > newest:
        mend = f"{OPTIMIZE.format(target=target.name)} --opset {newest}"
        yield Problem(Effect.FAILS.value, "the model", f"its opset is past {newest}", mend, [])


def _hazards(placement: Placement) -> Iterator[tuple[ir.Node, Complaint]]:
    for node, site in placement.sites.items():
        yield from ((node, complaint) for complaint in scale_hazards(site))
        if not subgraphs(node) and not is_understood(node, {}):
            yield node, _CUSTOM


def _verdict(fallbacks: list[Problem], findings: list[Problem]) -> str:
    effects = {finding.effect for finding in findings}
    grave = (effect.value for effect in (Effect.FAILS, Effect.WRONG) if effect in effects)
    return next(grave, "split" if fallbacks else "whole")
