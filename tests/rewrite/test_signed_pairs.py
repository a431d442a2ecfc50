import numpy as np
import pytest

from tests.support import apply_rules, assert_same_outputs, fired, parse, reasons


@pytest.mark.parametrize(("storage", "moves"), [("int8", False), ("uint8", True)])
def test_an_int8_pair_beside_a_product_stays_together(storage, moves):
    model = parse(
        f"""g (float[4,4] x) => (float[4,4] y) <float s = {{0.1}}, {storage} z = {{0}}> {{
            m = MatMul(x, w)  q = QuantizeLinear(m, s, z)  d = DequantizeLinear(q, s, z)
            y = Transpose(d) }}""",
        weights={"w": np.eye(4, dtype="f")},
    )
    result = apply_rules(model, "sink-dequantize")
    assert fired(result) == ({"sink-dequantize": 1} if moves else {})
    assert ("--target cpu" in reasons(result, "sink-dequantize")) != moves
    assert_same_outputs(model, result)
