"""A tiny translator, laid out as optimum exports one, and a recurrent voice detector."""

import json

import numpy as np
import onnx
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import parse, run

WORDS, WIDTH, START, STOP = 40, 64, 0, 1
_RNG = np.random.default_rng(0)
WEIGHTS = {
    name: _RNG.standard_normal(shape, np.float32) / (1 if name == "table" else 8)
    for name, shape in {
        "table": (WORDS, WIDTH),
        **dict.fromkeys(("mix", "cross", "key", "out"), (WIDTH, WIDTH)),
        "head": (WIDTH, WORDS),
    }.items()
}
_STATES = "float[b, s, 64] encoder_hidden_states"
_PAST = "float[b, 1, p, 64] past_key_values_0_decoder, float[b, 1, s, 64] past_key_values_0_encoder"
_OWN, _CROSS = "float[b, 1, q, 64] present_0_decoder", "float[b, 1, s, 64] present_0_encoder"
_LOGITS = "float[b, t, 40] logits"


_FIRST = """present_0_decoder# = Unsqueeze(k#, one) sums# = CumSum(k#, axis)
    c# = MatMul(encoder_hidden_states, cross) present_0_encoder# = Unsqueeze(c#, one)"""
_LATER = """new# = Unsqueeze(k#, one) c# = Squeeze(past_key_values_0_encoder, one)
    present_0_decoder# = Concat<axis = 2>(past_key_values_0_decoder, new#)
    sums# = ReduceSum<keepdims = 0>(present_0_decoder#, two)"""


def _step(cache, tag=""):
    """Each token sees the sum of the keys so far, and the mean of the encoder's."""
    return f"""e# = Gather(table, input_ids) k# = MatMul(e#, key) {cache}
        mean# = ReduceMean(c#, one) loud# = Mul(mean#, gain) seen# = Add(sums#, loud#)
        a# = Sin(seen#) h# = MatMul(a#, out) logits# = MatMul(h#, head)""".replace("#", tag)


def _model(graph):
    constants = {"one": [1], "two": [2], "axis": 1, "gain": np.float32(4)} | WEIGHTS
    words = set(graph.replace(",", " ").replace(")", " ").replace("(", " ").split())
    return parse(graph, opset=18, weights={n: x for n, x in constants.items() if n in words})


def graphs():
    ids = "int64[b, t] input_ids"
    outputs = f"{_LOGITS}, {_OWN}, {_CROSS}"
    branch = f"{_LOGITS}#, {_OWN}#, float[?, 1, ?, 64] present_0_encoder#"
    dummy = "present_0_encoder_b = Constant<value = float[0, 1, 1, 64] {}>()"
    texts = {
        "encoder_model": """(int64[b, s] input_ids) => (float[b, s, 64] last_hidden_state) {
            e = Gather(table, input_ids) m = MatMul(e, mix) last_hidden_state = Tanh(m) }""",
        "decoder_model": f"({ids}, {_STATES}) => ({outputs}) {{ {_step(_FIRST)} }}",
        "decoder_with_past_model": f"({ids}, {_PAST}) => ({_LOGITS}, {_OWN}) {{ {_step(_LATER)} }}",
        "decoder_model_merged": f"""({ids}, {_STATES}, {_PAST}, bool[1] use_cache_branch)
            => ({outputs}) {{
            logits, present_0_decoder, present_0_encoder = If(use_cache_branch) <
                then_branch = later () => ({branch.replace("#", "_b")}) {{
                    {_step(_LATER, "_b")} {dummy} }},
                else_branch = first () => ({branch.replace("#", "_a")}) {{
                    {_step(_FIRST, "_a")} }} > }}""",
    }
    return {name: _model(f"g {text}") for name, text in texts.items()}


def translator(folder, *, without=(), sidecars=False, inside="", **generation):
    (folder / inside).mkdir(parents=True)
    for name, model in graphs().items():
        if name not in without:
            options = {"save_as_external_data": sidecars, "location": f"{name}.onnx_data"}
            onnx.save(model, folder / inside / f"{name}.onnx", **options)
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"decoder_start_token_id": START, "eos_token_id": STOP, "max_new_tokens": 6}
    (folder / "generation_config.json").write_text(json.dumps(config | generation))
    (folder / "config.json").write_text('{"model_type": "tiny"}')
    return folder


def prompts(count=32):
    rng = np.random.default_rng(1)
    return [rng.integers(2, WORDS, rng.integers(3, 9)) for _ in range(count)]


def prompt_file(path, count=32):
    path.write_text("\n".join(" ".join(f"w{n}" for n in ids) for ids in prompts(count)))
    return path


def greedy(folder, ids, most=6):
    """Generate with the two separate decoders, apart from all of qwright's code."""
    states = run(folder / "encoder_model.onnx", {"input_ids": ids[None]}, optimized=True)[
        "last_hidden_state"
    ]
    feed = {"input_ids": np.array([[START]]), "encoder_hidden_states": states}
    found = first = run(folder / "decoder_model.onnx", feed, optimized=True)
    tokens = [int(found["logits"][0, -1].argmax())]
    while tokens[-1] != STOP and len(tokens) < most:
        feed = {
            "input_ids": np.array([tokens[-1:]]),
            "past_key_values_0_decoder": found["present_0_decoder"],
            "past_key_values_0_encoder": first["present_0_encoder"],
        }
        found = run(folder / "decoder_with_past_model.onnx", feed, optimized=True)
        tokens.append(int(found["logits"][0, -1].argmax()))
    return tokens


def detector(states=("h", "hn"), memory=0.9):
    """It sums what it hears, so an error in the state lasts."""
    before, after = states
    weights = {"w": WEIGHTS["mix"], "v": WEIGHTS["head"][:, :1] * 4, "keep": np.float32(memory)}
    graph = f"""g (float[1, 64] audio, float[1, 64] {before})
        => (float[1, 1] speech, float[1, 64] {after}) {{
        heard = MatMul(audio, w) old = Mul({before}, keep) {after} = Add(old, heard)
        score = MatMul({after}, v) speech = Sigmoid(score) }}"""
    return parse(graph, weights=weights)
