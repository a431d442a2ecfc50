import sys

import onnx_ir as ir
import pytest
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

    def read(inputs, text, name="d.txt", body="y = custom.Op(input_ids)", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        model = ir.from_proto(parse(f"g ({inputs}) => (float[n, s, 32] y) {{ {body} }}"))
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
        (IDS, "d.csv", "a,b", "Cannot tell from its name"),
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
