"""Small graphs whose fate depends on more than one node."""

GELU = """g (float[4,8] x) => (float[4,8] y)
    <float r = {1.4142135}, float one = {1}, float h = {0.5}> {
    d = Div(x, r)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, h) }"""

QUANTIZED_GELU = """g (float[4,8] x) => (float[4,8] y)
    <float r = {1.4142135}, float one = {1}, float h = {0.5}, float s = {0.1}, uint8 z = {128}> {
    d = Div(x, r)  e = Erf(d)  q = QuantizeLinear(e, s, z)  f = DequantizeLinear(q, s, z)
    a = Add(f, one)  m = Mul(x, a)  y = Mul(m, h) }"""

DYNAMIC_PRODUCT = """g (float[4,2] x) => (float[4,2] y)
    <int8[2,2] w = {1, 2, 3, 4}, int8 wz = {0}, float ws = {0.1}> {
    q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z, wz)
    c = Cast<to=1>(p)  both = Mul(s, ws)  y = Mul(c, both) }"""

MOVED_CODES = """g (uint8[4,8] x) => (float[32] y) <int64[1] flat = {32}, float s = {0.1}> {
    r = Reshape(x, flat)  d = DequantizeLinear(r, s)  y = Tanh(d) }"""

# The two Acos nodes wait for the same partition, so they make one cut.
TWO_ISLANDS = """g (float[4,8] x) => (float[4,8] y) {
    a = Sigmoid(x)  b = Tanh(x)  [one] c = Acos(a)  [two] d = Acos(b)  y = Add(c, d) }"""
