"""A two-layer decoder with a tied table and a KV cache, alone or merged behind an If."""

import numpy as np

from tests.support import parse

VOCABULARY, WIDTH, LAYERS = 96, 64, 2
_CACHE = range(LAYERS)


def _weights(dtype):
    rng = np.random.default_rng(0)
    # As in a trained model, the rows lie near a subspace, so a layer's inputs correlate.
    table = rng.standard_normal((VOCABULARY, 6)) @ rng.standard_normal((6, WIDTH)) / 12
    floats = {"table": table + rng.standard_normal(table.shape) / 50, "hidden": np.array(-1e4)}
    for name in (f"{kind}{layer}" for layer in _CACHE for kind in ("wq", "wk", "wup", "wdown")):
        floats[name] = rng.standard_normal((WIDTH, WIDTH)) / 12
    integers = {"zero": 0, "one": 1, "axis1": [1], "axis2": [2], "last": [-1], "end": [1 << 30]}
    return {k: v.astype(dtype) for k, v in floats.items()} | {
        k: np.array(v) for k, v in integers.items()
    }


def _body(end, *, square_mask, last_only):
    """`end` is added to each name that the body defines."""
    text = "h0@ = Gather(table, input_ids)\n"
    if square_mask:
        text += "flat@ = Squeeze(attention_mask, axis1) sees@ = Cast<to=9>(flat@)\n"
    else:
        text += """count@ = CumSum(attention_mask, one) keys@ = Unsqueeze(count@, axis1)
            queries@ = Unsqueeze(position_ids, axis2) own@ = Add(queries@, one)
            sees@ = LessOrEqual(keys@, own@)\n"""
    for i in _CACHE:
        text += f"""q{i}@ = MatMul(h{i}@, wq{i}) k{i}@ = MatMul(h{i}@, wk{i})
            present_{i}@ = Concat<axis=1>(past_{i}, k{i}@)
            t{i}@ = Transpose<perm=[0,2,1]>(present_{i}@) s{i}@ = MatMul(q{i}@, t{i}@)
            m{i}@ = Where(sees@, s{i}@, hidden) p{i}@ = Softmax<axis=-1>(m{i}@)
            a{i}@ = MatMul(p{i}@, present_{i}@) r{i}@ = Add(h{i}@, a{i}@)
            u{i}@ = MatMul(r{i}@, wup{i}) g{i}@ = Tanh(u{i}@) d{i}@ = MatMul(g{i}@, wdown{i})
            h{i + 1}@ = Add(r{i}@, d{i}@)\n"""
    final = f"Slice(h{LAYERS}@, last, end, axis1)" if last_only else f"Identity(h{LAYERS}@)"
    text += f"final@ = {final} head@ = Transpose(table) logits@ = MatMul(final@, head@)"
    return text.replace("@", end)


def decoder(*, merged=False, square_mask=False, last_only=False, dtype="f4"):
    real = {"f4": "float", "f2": "float16"}[dtype]

    def outputs(end):
        present = "".join(f", {real}[B,T,{WIDTH}] present_{i}{end}" for i in _CACHE)
        return f"{real}[B,{1 if last_only else 'S'},{VOCABULARY}] logits{end}{present}"

    def body(end):
        return _body(end, square_mask=square_mask, last_only=last_only)

    mask = "B,1,S,T" if square_mask else "B,T"
    inputs = f"int64[B,S] input_ids, int64[{mask}] attention_mask, int64[B,S] position_ids"
    inputs += "".join(f", {real}[B,P,{WIDTH}] past_{i}" for i in _CACHE)
    text = body("")
    if merged:
        inputs += ", bool[1] use_cache_branch"
        text = f"""logits, present_0, present_1 = If(use_cache_branch) <
            then_branch = cached () => ({outputs("_a")}) {{ {body("_a")} }},
            else_branch = first () => ({outputs("_b")}) {{ {body("_b")} }}>"""
    return parse(f"g ({inputs}) => ({outputs('')}) {{ {text} }}", weights=_weights(dtype))


def prompts(count=8, *, seed=0, past=0, merged=False, square_mask=False, dtype="f4", **_):
    rng, feeds = np.random.default_rng(seed), []
    for length in range(24, 24 + count):
        square = np.tril(np.ones((1, 1, length, past + length), np.int64), past)
        feed = {
            "input_ids": rng.integers(VOCABULARY, size=(1, length)),
            "attention_mask": square if square_mask else square[0, :, -1],
            "position_ids": np.arange(past, past + length)[np.newaxis],
        }
        for i in _CACHE:
            feed[f"past_{i}"] = (rng.standard_normal((1, past, WIDTH)) / 4).astype(dtype)
        feeds.append(feed | ({"use_cache_branch": np.array([past > 0])} if merged else {}))
    return feeds
