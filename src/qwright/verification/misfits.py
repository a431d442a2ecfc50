"""Find values that an input's or output's new type cannot hold."""

from collections.abc import Sequence

import onnx_ir as ir

from qwright.graph.dtypes import misfit, name_of
from qwright.report import Status
from qwright.verification.reference import Reference
from qwright.verification.verify import Verdict


def judge_fit(
    verdict: Verdict,
    reference: Reference,
    inputs: Sequence[str],
    outputs: Sequence[str],
    dtype: ir.DataType,
) -> None:
    """One wrapped index among many leaves the SQNR high, so the ranges are checked apart."""
    for sample, (feed, given) in enumerate(zip(reference.feeds, reference.outputs(), strict=True)):
        for role, names, values in (("input", inputs, feed), ("output", outputs, given)):
            for name in names:
                if name in values and (outlier := misfit(values[name], dtype)) is not None:
                    fault = f"{role} '{name}' holds {outlier:g}, which {name_of(dtype)} cannot"
                    if reference.on_data:
                        verdict.record.status = Status.FAILED
                        verdict.record.failure = f"on sample {sample} of the data, {fault}"
                    else:
                        verdict.warnings.append(f"On generated inputs, {fault}.")
                    return
