"""A sample of ONNX's own test models. `python -m benchmarks.onnx_models` runs them all."""

import pytest

from tests.onnx_models.commands import FAULTS, Outcome, outcomes
from tests.support import operator_cases

SAMPLE = """ai_onnx_ml_binarizer argmax_keepdims_example atanh greater max_int16 softmax_axis_1
attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal gemm_all_attributes if
melweightmatrix scan_sum pow_types_int32_float32 maxpool_2d_ceil_output_size_reduce_by_one"""


@pytest.mark.parametrize("name", SAMPLE.split())
def test_no_command_crashes_or_refuses_in_error(name):
    (case,) = (case for case in operator_cases() if case.name == f"test_{name}")
    found = list(outcomes(case))
    assert [each for each in found if each[1] in FAULTS] == []
    assert any(outcome is Outcome.DONE for _, outcome, _ in found)
