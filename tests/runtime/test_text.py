import json
import sys

import numpy as np
import onnx_ir as ir
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import qwright
from qwright.runtime.data import DataOptions, read_data
from tests.support import parse

IDS = "int64[n, s] input_ids"


@pytest.fixture
def read(tmp_path):
    words = {"?": 0, "a": 1, "b": 2, "é": 3, "[END]": 8, "[PAD]": 9}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A [END]", None, [("[END]", 8)])
    tokenizer.enable_padding(length=20, pad_id=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def read(inputs, text, name="d.txt", body="y = custom.Op(input_ids)", weights=None, **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        graph = f"g ({inputs}) => (float[n, s, 32] y) {{ {body} }}"
        model = ir.from_proto(parse(graph, weights=weights))
        options = DataOptions(**options or {"tokenizer": str(tmp_path)})
        return read_data(tmp_path / name, model, options).feeds

    return read


@pytest.mark.parametrize(
    ("inputs", "name", "text", "ids"),
    [
        (IDS, "d.txt", "\ufeffa é\r\n \r\nb", [[[1, 3, 8]], [[2, 8]]]),
        (
            IDS,
            "d.jsonl",
            '"a"\n\n{"id": "a", "text": "b"}\n{"q": "é"}',
            [[[i, 8]] for i in (1, 2, 3)],
        ),
        (IDS, "d.txt", "a " * 600, [[[1] * 511 + [8]]]),
        ("int32[1, 3] input_ids", "d.txt", "a\nb b b b", [[[1, 8, 9]], [[2, 2, 8]]]),
        ("int64[2, s] input_ids", "d.txt", "a\nb b\na", [[[1, 8, 9], [2, 2, 8]]]),
    ],
)
def test_lines_become_ids(read, inputs, name, text, ids):
    assert [feed["input_ids"].tolist() for feed in read(inputs, text, name)] == ids


def test_what_text_implies_is_filled_in(read, tmp_path):
    inputs = (
        "float[n, 3] attention_mask, int64[n, 3] token_type_ids, int64[n, 3] position_ids,"
        " int64[n, 3] input_ids, bool[1] use_cache_branch, float16[n, 2, past, head_dim] past_key"
    )
    body = "y = custom.Attention<num_heads = 4>(input_ids, past_key)"
    feed = dict(read(inputs, "b", body=body, beside=tmp_path / "onnx")[0])
    assert feed.pop("past_key").shape == (1, 2, 0, 8)
    assert [a.tolist()[0] for a in feed.values()] == [
        [1, 1, 0],
        [0] * 3,
        [0, 1, 2],
        [2, 8, 9],
        False,
    ]


@pytest.mark.parametrize(
    ("inputs", "name", "text", "message"),
    [
        (IDS, "d.txt", "é".encode("cp1252"), "not UTF-8"),
        (IDS, "d.txt", "a".encode("utf-16-le"), "not UTF-8"),
        (IDS, "d.txt", "\n", "no samples"),
        (IDS, "d.xlsx", "a,b", "Cannot tell from its name"),
        (IDS, "d.jsonl", '"a"\n{', r"line 2 of .*d\.jsonl"),
        (IDS, "d.jsonl", '{"q": "a", "r": "b"}', "what the text is in line 1"),
        ("float[n] input_ids", "d.txt", "a", "no input takes token ids"),
        (f"{IDS}, float[1] speed", "d.txt", "a", "no 'speed' in line 1"),
        (f"{IDS}, float[n, 2, p, width] past_key", "d.txt", "a", "--dim width=N"),
    ],
)
def test_text_that_cannot_be_used(read, inputs, name, text, message):
    with pytest.raises(qwright.InputError, match=message):
        read(inputs, text, name)


def test_a_wrong_or_missing_tokenizer(read, monkeypatch):
    with pytest.raises(qwright.InputError, match=r"token 8 in line 1.* knows only 5"):
        read(f"{IDS}, float[5, 32] table", "a", body="y = Gather(table, input_ids)")
    with pytest.raises(qwright.InputError, match="Give --tokenizer"):
        read(IDS, "a", tokenizer=None)
    with pytest.raises(qwright.InputError, match=r"no/tokenizer\.json does not exist"):
        read(IDS, "a", tokenizer="no/tokenizer.json")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(qwright.InputError, match=r'pip install "\.\[text\]"'):
        read(IDS, "a")


def test_compare_pads_text_to_the_length_that_the_second_model_fixes(read, tmp_path):
    (tmp_path / "d.txt").write_text("a b")
    a, b = (
        parse(f"g (int64[{dims}] input_ids) => (float[{dims}] y) {{ y = Cast<to = 1>(input_ids) }}")
        for dims in ("n, s", "1, 6")
    )
    report = qwright.compare(a, b, data=tmp_path / "d.txt", tokenizer=str(tmp_path))
    assert report.verification.status == "measured"
    assert report.verification.outputs[0].identical


def write(folder, **configs):
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "record",
    [
        {"id": "a"},
        {"id": "a", "input_ids": [1, 2]},
        {"_id": "a", "text": None},
        {"docId": "a"},
        {"example_id": "a", "n": 1},
        {"UUID": "a"},
        {"label": "a", "tokens": ["b"]},
        {"url": "a"},
    ],
)
def test_an_id_is_no_text(read, record):
    with pytest.raises(qwright.InputError, match=f"line 1 of .*which has '{next(iter(record))}'"):
        read(IDS, json.dumps(record), "d.jsonl")


@pytest.mark.parametrize("field", ["sentence", "Text", " text ", "valid", "source"])
def test_the_text_beside_an_id_is_found(read, field):
    (feed,) = read(IDS, json.dumps({"id": "a", field: "b", "label": "a"}), "d.jsonl")
    assert feed["input_ids"].tolist() == [[2, 8]]


@pytest.mark.parametrize(
    ("configs", "length"),
    [
        ({"tokenizer_config": {"model_max_length": 7}}, 7),
        ({"tokenizer_config": {"max_len": 7}}, 7),
        ({"tokenizer_config": {"model_max_length": 1000000000000000019884624838656}}, 512),
        ({"tokenizer_config": {"model_max_length": 1e30}}, 512),
        ({"tokenizer_config": {"model_max_length": float("inf")}}, 512),
        ({"tokenizer_config": {"model_max_length": None}}, 512),
        ({"tokenizer_config": {"model_max_length": 131072}}, 512),
        ({"config": {"model_type": "bert", "max_position_embeddings": 66}}, 66),
        ({"config": {"model_type": "gpt2", "n_positions": 66}}, 66),
        ({"config": {"model_type": "xlnet", "max_position_embeddings": -1}}, 512),
        (
            {"config": {"model_type": "roberta", "max_position_embeddings": 66, "pad_token_id": 1}},
            64,
        ),
    ],
)
def test_the_configs_limit_the_length(read, tmp_path, configs, length):
    write(tmp_path, **configs)
    for options in ({"beside": tmp_path / "onnx"}, {"tokenizer": str(tmp_path / "tokenizer.json")}):
        assert read(IDS, "a " * 600, **options)[0]["input_ids"].shape == (1, length)


LENGTH = "shape = Shape(input_ids) length = Gather(shape, one)"
COUNT = "e = Equal(input_ids, one) k = Not(e) m = Cast<to=7>(k) c = CumSum(m, one) z = Mul(c, m)"
SLICE = "end = Shape<start=1>(input_ids) p = Slice(buffer, zeros, end)"


@pytest.mark.parametrize(
    ("body", "length"),
    [
        (f"{COUNT} p = Add(z, one)", 32),  # RoBERTa
        (f"{LENGTH} p = Range(zero, length, one)", 34),
        (f"{LENGTH} r = Range(zero, length, one) p = Add(two, r)", 32),  # BART
        (SLICE, 34),  # BERT
        ("p = Range(zero, two, one)", 512),
        (f"{LENGTH} r = Range(zero, length, one) p = Min(r, two)", 512),
        (f"{LENGTH} r = Range(zero, length, one) p = Mul(r, zero)", 512),
    ],
)
def test_a_table_of_positions_limits_the_length(read, body, length):
    weights = {"zero": 0, "one": 1, "two": 2, "zeros": [0], "buffer": np.arange(34)}
    weights["table"] = np.zeros((34, 32), "f")
    (feed,) = read(IDS, "a " * 600, body=f"{body} y = Gather(table, p)", weights=weights)
    assert feed["input_ids"].shape == (1, length)


@pytest.mark.parametrize(
    ("configs", "positions"),
    [
        ({"config": {"model_type": "roberta", "pad_token_id": 1}}, [[2, 3, 1, 1], [2, 3, 4, 5]]),
        (
            {"tokenizer_config": {"model_max_length": 4, "pad_token": "a"}},
            [[2, 3, 1, 1], [2, 3, 4, 5]],
        ),
        ({"config": {"model_type": "bert", "pad_token_id": 1}}, [[*range(6)]] * 2),
        ({"tokenizer_config": {"padding_side": "left"}}, [[0, 0, 0, 0, 0, 1], [*range(6)]]),
    ],
)
def test_positions_are_numbered_as_the_model_expects(read, tmp_path, configs, positions):
    write(tmp_path, **configs)
    (feed,) = read(
        "int64[2, s] input_ids, int64[2, s] position_ids, int64[s] cache_position",
        "b\n" + "b " * 9,
        body="y = Gather(table, position_ids)",
        weights={"table": np.zeros((6, 32), "f")},
    )
    assert feed["position_ids"].tolist() == positions
    assert feed["cache_position"].tolist() == [*range(len(positions[0]))]


@pytest.mark.parametrize("file", ["tokenizer_config.json", "tokenizer.json"])
@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("truncation", ["left", "right"])
def test_the_sides_are_those_of_transformers(read, tmp_path, file, padding, truncation):
    config = {"model_max_length": 4, "pad_token": "[PAD]"}
    if file == "tokenizer.json":
        tokenizer = Tokenizer.from_file(str(tmp_path / file))
        tokenizer.enable_padding(direction=padding, pad_id=9)
        tokenizer.enable_truncation(4, direction=truncation)
        tokenizer.save(str(tmp_path / file))
    else:
        config |= {"padding_side": padding, "truncation_side": truncation, "pad_token": "?"}
    write(tmp_path, tokenizer_config=config)
    texts = ["b", "a a é b b", "a " * 9000 + "é b"]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = theirs(texts, padding=True, truncation=True)
    (feed,) = read("int64[3, s] input_ids, int64[3, s] attention_mask", "\n".join(texts))
    assert {name: feed[name].tolist() for name in feed} == {name: expected[name] for name in feed}


def test_lengths_without_a_mask_keep_the_padding_on_the_right(read, tmp_path):
    write(tmp_path, tokenizer_config={"padding_side": "left"})
    (feed,) = read("int64[1, 3] input_ids, int64[1] input_lengths", "a")
    assert [array.tolist() for array in feed.values()] == [[[1, 8, 9]], [2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"padding_side": "top"}', "padding_side in .* is 'top'"),
        ('{"model_max_length": "7"}', "Make it a number"),
        ('{"a": 1,}', r"tokenizer_config\.json as a tokenizer's config"),
        ("[]", "no JSON object"),
    ],
)
def test_a_tokenizers_config_that_cannot_be_used(read, tmp_path, content, message):
    (tmp_path / "tokenizer_config.json").write_text(content)
    with pytest.raises(qwright.InputError, match=message):
        read(IDS, "a")


@pytest.mark.parametrize("name", ["d.txt", "D.TXT", "d.text", "d.jsonl", "d.ndjson"])
@pytest.mark.parametrize(
    "layout",
    [
        "\ufeff{}\r\n{}\r\n",
        "{}\r{}\r",
        "\n\n{}\n \n{}\n\n\n",
        " {}\t\t\r\n{}\xa0\r\n\t\t\r\n",
        "{}\r\r\n{}",
    ],
)
def test_text_as_windows_and_spreadsheets_save_it(read, name, layout):
    lines = ['{"text": "a é"}', '"b"'] if "json" in name else ["a é", "b"]
    feeds = read(IDS, layout.format(*lines), name)
    assert [feed["input_ids"].tolist() for feed in feeds] == [[[1, 3, 8]], [[2, 8]]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(read, tmp_path, encoding):
    model = {"model_type": "bert", "max_position_embeddings": 3}
    write(tmp_path, tokenizer_config={"truncation_side": "left"}, config=model)
    for file in tmp_path.glob("*.json"):
        text = json.dumps(json.loads(file.read_bytes()), indent="\t", ensure_ascii=False)
        file.write_text(text, encoding, newline="\r\n")
    assert read(IDS, "a a b é")[0]["input_ids"].tolist() == [[2, 3, 8]]
