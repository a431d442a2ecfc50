"""Pairs, chats and tables."""

import itertools
import json

import onnx_ir as ir
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import qwright
from qwright.runtime.data import DataOptions, read_data
from qwright.runtime.readers import chats
from qwright.runtime.readers.lines import read_lines
from tests.support import parse

WORDS = ["?", "[CLS]", "[SEP]", "[PAD]", "user", "assistant", "tools", *"abcdefghijkl"]
BERT = processors.TemplateProcessing(
    "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
)
TEMPLATE = """{{ bos_token }}
{% if tools %} tools {{ tools | tojson }} {% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %} {{ message.role }} {{ message.content }} {% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %} assistant{% endif %}"""
ASKED = [{"role": "system", "content": "c"}, {"role": "user", "content": "a b"}]


def save_tokenizer(folder, processor=BERT, **config):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if processor is not None:
        tokenizer.post_processor = processor
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="[CLS]",
        eos_token="[SEP]",
        pad_token="[PAD]",
        **config,
    )
    theirs.save_pretrained(folder)
    return theirs


def feeds(folder, records, length="s"):
    (folder / "d.jsonl").write_text("\n".join(map(json.dumps, records)))
    inputs = ", ".join(f"int64[n, {length}] {name}" for name in ("input_ids", "token_type_ids"))
    model = ir.from_proto(parse(f"g ({inputs}) => (float[n] y) {{ y = custom.Op(input_ids) }}"))
    data = read_data(folder / "d.jsonl", model, DataOptions(beside=folder))
    return [{name: array[0].tolist() for name, array in feed.items()} for feed in data.feeds]


@pytest.fixture
def read(tmp_path):
    def read(name, text, *fields):
        (tmp_path / name).write_bytes(text.encode())
        read.notes = []
        return [texts for _, texts in read_lines(tmp_path / name, read.notes.append, fields)]

    return read


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [10, 11])
@pytest.mark.parametrize(
    "processor", [BERT, processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1)), None]
)
def test_pairs_are_those_of_transformers(tmp_path, processor, length, side):
    theirs = save_tokenizer(tmp_path, processor, truncation_side=side)
    texts = [" ".join("abcdefghijkl"[:count]) for count in (0, 1, 3, 4, 5, 7, 9, 12)]
    pairs = list(itertools.product(texts, texts))[1:]
    wanted = theirs(
        *map(list, zip(*pairs, strict=True)),
        truncation=True,
        padding="max_length",
        max_length=length,
        return_token_type_ids=True,
    )
    found = feeds(tmp_path, pairs, length)
    for name in ("input_ids", "token_type_ids"):
        assert [feed[name] for feed in found] == wanted[name]


def test_a_long_pair_is_cut_at_once(tmp_path):
    save_tokenizer(tmp_path)
    assert feeds(tmp_path, [["a " * 9000, "b " * 9000]], 5)[0]["input_ids"] == [1, 7, 2, 8, 2]


@pytest.mark.parametrize(
    "names",
    [
        ("text", "text_pair"),
        ("query", "passage"),
        ("query", "document"),
        ("premise", "hypothesis"),
        ("Sentence 1", "Sentence 2"),
        ("question", "context"),
    ],
)
def test_the_usual_pairs_are_known(read, names):
    first, second = names
    assert read("d.jsonl", json.dumps({second: "b", "id": "x", first: "a"})) == [("a", "b")]
    assert read("d.csv", f"{second},genre,{first}\nb,x,a") == [("a", "b")]
    assert f"{first!r} and {second!r}, as pairs, and not from 'genre'" in read.notes[0]


def test_fields_can_be_named(read):
    line = '{"text": "a", "query": "b", "text_pair": null, "both": ["c", "d"]}'
    assert read("d.jsonl", line) == [("a",)]
    assert "not from 'query'" in read.notes[0]
    assert read("d.jsonl", line, "query", "text") == [("b", "a")]
    assert read("d.jsonl", line, "both") == [("c", "d")]
    assert read("d.csv", "My Words,text\na,b", "my words") == [("a",)]
    assert read("d.txt", "a", "text") == [("a",)]
    assert "was ignored" in read.notes[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv", 'id,text\n1,"é, b; c"\n2,"x\n""y"""\n'),
        ("d.CSV", '\ufeffText;score\r\n"é, b; c";0,5\r\n;\r\n"x\r\n""y""";1\r\n'),
        ("d.csv", 'sep=|\rreview|stars\ré, b; c|1\r"x\r""y"""|2'),
        ("d.csv", '\n,review,\n0, "é, b; c",\n1,"x\n""y""",\n'),
        ("d.csv", 'text\né, b; c\n\n"x\n""y"""'),
        ("d.tsv", 'label\tsentence\npos\té, b; c\nneg\t"x\n""y"""\n'),
    ],
)
def test_tables_as_spreadsheets_save_them(read, name, text):
    assert read(name, text) == [("é, b; c",), ('x\n"y"',)]


def test_bare_quotes_in_a_tsv_and_long_cells(read):
    assert read("d.tsv", 'id\ttext\n1\t"a" b\n2\t"c\n') == [('"a" b',), ('"c',)]
    assert read("d.csv", "id,text\n1," + "a" * 200_000) == [("a" * 200_000,)]


@pytest.mark.parametrize(
    ("name", "text", "fields", "message"),
    [
        ("d.csv", "title,body\na,b", (), "which has 'title', 'body'. .*--text-field"),
        ("d.jsonl", '{"query": "a", "doc": "b", "passage": "c"}', (), "'passage'. .*--text-field"),
        ("d.jsonl", '{"query": "a", "passage": ["b"]}', (), "'passage' is no string"),
        ("d.jsonl", '["a", "b", "c"]', (), "a list of two"),
        ("d.jsonl", '{"messages": [{"from": "human"}]}', (), 'has no "role"'),
        ("d.csv", "title,body\na,b", ("text",), "no 'text' in .* 'title', 'body'"),
        ("d.csv", "a,b,c\na,b,c", ("a", "b", "c"), "given 3 times"),
        ("d.csv", "text,text\na,b", (), "two columns named 'text'"),
        ("d.csv", 'id,text\n1,"a\nb"\n2,a, b', (), "Line 4 of .* has 3 cells"),
        ("d.csv", 'id,text\n1,a\n2,"b\n3,c', (), "line 3 of .*Close each quote"),
        ("d.csv", "It was good.\nIt was bad.", (), "first row must name the columns"),
        ("d.tsv", "1\tIt was good.\n2\tIt was bad.", (), "first row must name the columns"),
    ],
)
def test_an_unclear_file(read, name, text, fields, message):
    with pytest.raises(qwright.InputError, match=message):
        read(name, text, *fields)


@pytest.mark.parametrize("place", ["file", "config", "named"])
def test_chats_are_those_of_transformers(tmp_path, place):
    theirs = save_tokenizer(tmp_path, chat_template=TEMPLATE)
    if place != "file":
        (tmp_path / "chat_template.jinja").unlink()
        config = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
        template = TEMPLATE if place == "config" else [{"name": "default", "template": TEMPLATE}]
        path.write_text(json.dumps(config | {"chat_template": template}))
    answered, tools = [*ASKED, {"role": "assistant", "content": "d"}], [{"name": "x a <b> b x"}]
    wanted = [
        theirs.apply_chat_template(ASKED, add_generation_prompt=True),
        theirs("a"),
        theirs.apply_chat_template(answered, tools=tools),
    ]
    found = feeds(tmp_path, [ASKED, "a", {"messages": answered, "tools": tools}])
    assert [feed["input_ids"] for feed in found] == [one["input_ids"] for one in wanted]
    assert found[0]["input_ids"] == [1, 4, 7, 8, 2, 5]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "line 1 of .*Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time"),
        ("{{ messages[0].content * 3000000000 }}", "memory limit"),
        ("{{ 'a' * 2000 }}", "limit of 1,000 characters"),
    ],
)
def test_a_template_that_fails(tmp_path, monkeypatch, template, message):
    if message == "time":
        monkeypatch.setattr(chats, "MAX_SECONDS", 0.5)
    monkeypatch.setattr(chats, "MAX_CHARACTERS", 1000)
    save_tokenizer(tmp_path, chat_template=template)
    with pytest.raises(qwright.InputError, match=f": .*{message}|^There .*{message}|on {message}"):
        feeds(tmp_path, [{"messages": ASKED}])


@pytest.mark.parametrize("length", [5, 20])
def test_sentence_transformers_sets_the_length(tmp_path, length):
    save_tokenizer(tmp_path, model_max_length=10)
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": length}))
    assert len(feeds(tmp_path, ["a " * 50])[0]["input_ids"]) == length
