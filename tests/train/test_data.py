import gzip
import json
import tracemalloc

import numpy as np
import pytest
from data_files import FORMATS, written
from safetensors.numpy import save_file

import spmd
from spmd import files
from spmd.api.team import Team
from spmd.mesh.block import Block
from spmd.sim.virtual import VirtualCommunicator
from spmd.train.data import tokenizer
from spmd.train.data import tokens as data
from spmd.train.data.records import Reading, data_files
from spmd.train.data.tokenizer import Tokenizer
from spmd.train.data.tokens import DEMO_TEXT, Tokens, shuffled
from spmd.train.hub.sources import find_model
from spmd.train.hub.weights import file_reader

RECORDS = '{"text": "caf\u00e9"}\n\n{"id": 2, "text": "a\u2028b"}'


def on_three_ranks(path, tokenizer, vocab, key="text", end=None, encoding=None):
    mesh = spmd.ProcessMesh(x=3)
    team = Team(mesh, VirtualCommunicator(mesh.ranks))
    return Tokens(data_files([path], "--data"), Tokenizer(tokenizer), vocab, team, Reading(key, encoding), end)


def read_tokens(*args):
    return on_three_ranks(*args)[:]


def text_of(tokens):
    return bytes(tokens.tolist()).decode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_jsonl_reads_alike_however_it_was_saved(tmp_path, encoding, line_end):
    (path := tmp_path / "data.JSONL").write_bytes(RECORDS.replace("\n", line_end).encode(encoding))
    assert text_of(read_tokens(path, None, 256)) == "caf\u00e9\na\u2028b\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"txt": "a"}', "line 2, has no 'text'.*Did you mean 'txt'"),
        ('{"text": ["a"]}', r'line 2, has \["a"\] under'),
        ('{"text": "a"', "line 2, is not valid JSON"),
        ('["a"]', "line 2, is no JSON object"),
        (r'{"text": "\ud800"}', "line 2, has half of a surrogate pair"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, line, message):
    (path := tmp_path / "data.jsonl").write_text('{"text": "a"}\n' + line)
    with pytest.raises(spmd.Error, match=message):
        read_tokens(path, None, 256)


def test_with_a_tokenizer_records_end_with_the_end_token_and_pieces_change_nothing(tmp_path, monkeypatch):
    source = find_model("distilbert/distilgpt2", with_weights=True)
    (path := tmp_path / "data.jsonl").write_text('{"body": "Hello world"}\n' * 2)
    assert read_tokens(path, source.tokenizer, 50257, "body", source.end_token).tolist() == [15496, 995, 50256] * 2
    whole = read_tokens(DEMO_TEXT, source.tokenizer, 50257)
    monkeypatch.setattr(tokenizer, "PIECE", 10)
    np.testing.assert_array_equal(read_tokens(DEMO_TEXT, source.tokenizer, 50257), whole)


def test_a_text_in_many_pieces_is_read_at_any_places(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "PIECE", 50)
    monkeypatch.setattr(files, "CHUNK", 7)
    text = "caf\u00e9 " * 40 + "\n" * 30 + "x" * 500 + "\U0001f600"
    (path := tmp_path / "data.txt").write_bytes(
        f"{' ' * 20}{text}{chr(10) * 20}".replace("\n", "\r\n").encode("utf-16")
    )
    expected, tokens = np.array([*f"{text}\n".encode()]), on_three_ranks(path, None, 256)
    places = np.random.default_rng(0).integers(len(expected) - 130, size=(20, 1)) + np.arange(130)
    np.testing.assert_array_equal(tokens[:], expected)
    np.testing.assert_array_equal(tokens[places], expected[places])


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl", "data.json", "data.csv.gz", "data.parquet"])
def test_memory_does_not_grow_with_the_text(tmp_path, name):
    path = written(tmp_path / name, [{"text": "word " * 400}] * 10_000)
    tracemalloc.start()
    on_three_ranks(path, None, 256).batch(5, batch=4, seq=8, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 / 3


def test_a_long_pass_visits_each_window_once_in_an_order_of_its_own(monkeypatch):
    monkeypatch.setattr(data, "MAX_LISTED", 0)
    first, second = (shuffled(np.arange(5000), 5000, 0, epoch) for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(5000))
    assert np.abs(np.corrcoef([first, second, np.arange(5000)]) - np.eye(3)).max() < 0.05


def test_a_short_text_and_a_token_past_the_vocabulary_are_refused():
    with pytest.raises(spmd.Error, match="one batch of 64 x 64 needs 4097"):
        on_three_ranks(DEMO_TEXT, None, 256).require_batch(64, 64)
    with pytest.raises(spmd.Error, match="past the model's vocabulary of 100"):
        read_tokens(DEMO_TEXT, None, 100)


def test_evaluation_batches_count_each_token_once(tmp_path):
    (path := tmp_path / "data.txt").write_text("abcdefgh")
    labels = np.concatenate([batch["labels"].ravel() for batch in on_three_ranks(path, None, 256).in_order(2, 3)])
    assert labels.tolist() == [*b"bcdefgh\n", *[-100] * 4]


TEXTS = ['caf\u00e9, "so"; he\tsaid', "two\nlines", "007", "NA", " [x] "]


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_records_give_the_same_tokens_in_each_format(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "CHUNK", 11)
    path = written(tmp_path / name, [{"id": number, "text": text} for number, text in enumerate(TEXTS)])
    assert text_of(read_tokens(path, None, 256)) == "\n".join([*TEXTS, ""])
    with pytest.raises(spmd.Error, match=r"has no 'body'\. Its columns are 'id', 'text'"):
        read_tokens(path, None, 256, "body")


@pytest.mark.parametrize(
    "content",
    [
        "id;text\r\n1;a, b\r\n;\r\n2;c\r\n",
        '\ufeffMy data\n\n"id","Text ",\n1,"a, b",\n2,c,\n',
        'id, text\n1, "a, b"\n2, c\n',
        "sep=|\nid|text\n1|a, b\nid|text\n2|c",
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "data.csv").write_bytes(content.encode())
    assert text_of(read_tokens(path, None, 256)) == "a, b\nc\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,a\n2,b, c\n", "line 3, has 3 cells, and the header has 2"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2, is no valid row"),
        ("a.csv", b"text\ncaf\xe9\n", "not UTF-8 text.*--encoding"),
        ("a.json", b'[{"text": "a"},\n', "the array does not end"),
        ("a.jsonl", b'{"text": "a"}\n{"messages": [{}]}', "line 2, is a conversation"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-12], "damaged"),
        ("a.jsonl.zst", b'{"text": "a"}', "damaged"),
        ("a.parquet", b"PAR1", "no whole Parquet file"),
        ("a.txt", b'{"text": "a"}\n', "holds JSON"),
        ("a", b"id\ttext\n1\ta\n", "holds a table"),
        ("a.xml", b"<a/>", r"does not read \.xml"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_nothing_structured_is_read_as_raw_text(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(spmd.Error, match=message):
        read_tokens(path, None, 256)


def test_another_encoding_is_named(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"text\ncaf\xe9\n")
    assert text_of(read_tokens(path, None, 256, "text", None, "cp1252")) == "caf\u00e9\n"
    with pytest.raises(spmd.Error, match="no text encoding 'rot13'"):
        read_tokens(path, None, 256, "text", None, "rot13")


def test_a_folder_and_a_glob_give_their_data_in_order(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("b.csv", "a.parquet", "more/c.jsonl.zst", "README.md", "dataset_info.json", ".hidden.jsonl"):
        written(tmp_path / name, [{"text": name}])
    assert text_of(read_tokens(tmp_path, None, 256)) == "a.parquet\nb.csv\nmore/c.jsonl.zst\n"
    assert text_of(read_tokens(tmp_path / "**/[bc].*", None, 256)) == "b.csv\nmore/c.jsonl.zst\n"
    with pytest.raises(spmd.Error, match="There is no file"):
        read_tokens(tmp_path / "*.tsv", None, 256)


@pytest.fixture
def in_two_files(tmp_path):
    demo = find_model("demo", with_weights=False)
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=x.shape).astype("float16") for name, x in demo.model.weights().items()}
    homes = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(weights)}
    for file in {*homes.values()}:
        save_file({name: x for name, x in weights.items() if homes[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "config.json").write_text(json.dumps(demo.config))
    (tmp_path / "tokenizer.json").touch()
    return weights


def test_weights_are_read_from_several_files(tmp_path, in_two_files):
    source = find_model(str(tmp_path), with_weights=True)
    read = file_reader(source.model, source.weights, np.dtype("float32"))
    for name, weight in in_two_files.items():
        np.testing.assert_array_equal(read(name, Block.whole(weight.shape)), weight)


@pytest.mark.parametrize(
    ("file", "message"),
    [("../other.safetensors", "no safetensors file beside it"), ("gone.safetensors", "has no gone")],
)
def test_an_index_cannot_name_a_file_that_is_not_beside_it(tmp_path, in_two_files, file, message):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file}}))
    with pytest.raises(spmd.Error, match=message):
        find_model(str(tmp_path), with_weights=True)
