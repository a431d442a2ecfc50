import pytest

from tests.shapes.onnx_cases import tally


@pytest.mark.parametrize(("symbolic", "share"), [(False, 0.95), (True, 0.9)])
def test_nearly_all_are_resolved_and_none_is_wrong(symbolic, share):
    counts, wrong = tally(symbolic=symbolic)
    assert wrong == {}
    assert counts["resolved"] >= share * counts.total()
