import csv
import gzip
import io
import json
import os
import pickle
import socket

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stretto.errors import ConfigError, DataError
from stretto.text import row_files
from stretto.text.sources import read_rows


def calling(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


CHATS = [
    {"messages": [{"role": "user", "content": "Café \u2028 😀\r\n"}, calling(x=1, y=None, when="2024-01-31")]},
    {"messages": [{"content": [{"type": "text", "text": "007"}], "role": "user"}, calling(x="1", z=[0.1, 2**70])]},
    {"prompt": "NA", "completion": "null", "tools": [], "score": 1e-17, "note": None},
]
TABLE = [
    {"prompt": "NA", "completion": "007"},
    {"prompt": 'Café; "quoted", and\ttabbed', "completion": "two\n\nlines"},
    {"prompt": "null", "completion": ""},
    {"prompt": "1e3", "completion": " True "},
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, TABLE[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(TABLE)
    return text.getvalue()


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Writes a file in the working directory, which has a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def write(name, contents):
        data = contents.encode() if isinstance(contents, str) else contents
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return name

    return write


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.jsonl", jsonl(CHATS), CHATS),
        ("a.json", jsonl(CHATS), CHATS),
        ("a.json", json.dumps(CHATS), CHATS),
        ("a.JSONL", json.dumps(CHATS, indent=2), CHATS),
        ("a.jsonl", "\n \n" + jsonl(CHATS).replace("\n", "\n\n").rstrip(), CHATS),
        ("a.jsonl", jsonl(CHATS[:1]) + "\ufeff" + jsonl(CHATS[1:]), CHATS),
        ("a.jsonl.gz", jsonl(CHATS), CHATS),
        ("a.csv", table(","), TABLE),
        ("a.csv", "sep=;\n" + table(";") + ";\n\n", TABLE),
        ("a.csv.gz", "\n" + table("\t"), TABLE),
        ("a.tsv", table("\t"), TABLE),
        ("a.csv", pd.DataFrame(TABLE).to_csv(lineterminator="\n"), TABLE),
        ("a.csv", 'prompt, completion\nHi, "a, b"\n', [{"prompt": "Hi", "completion": "a, b"}]),
        ("a.csv", "text;;\n1,5;;\n", [{"text": "1,5"}]),
        ("a.csv", "text\n" + "long " * 40_000, [{"text": "long " * 40_000}]),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_file_gives_the_same_rows_however_it_was_saved(write, name, text, expected):
    for encoding, ending in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n")]:
        rows = read_rows(write(name, text.replace("\n", ending).encode(encoding)))
        assert repr(list(rows)) == repr([rows[index] for index in range(len(rows))]) == repr(expected)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def test_json_may_be_cut_into_chunks_anywhere(tmp_path, monkeypatch):
    @given(st.lists(VALUES, min_size=1, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
    def check(values, chunk, indent):
        monkeypatch.setattr(row_files, "_CHUNK", chunk)
        rows = [{"value": value, "index": index} for index, value in enumerate(values)]
        texts = [json.dumps(row, indent=indent) for row in rows]
        lines = [2 + sum(text.count("\n") + 1 for text in texts[:index]) for index in range(len(rows))]
        (tmp_path / "a.json").write_text("[\n" + ",\n".join(texts) + "]")
        assert list(row_files.read_file(tmp_path / "a.json")) == list(zip(lines, rows, strict=True))

    check()


def test_a_row_is_named_by_its_file_and_line(write):
    write("b[1].jsonl", "\n" + jsonl(CHATS).replace("\n", "\r\n\r\n"))
    write("a2.csv", table(";"))
    pq.write_table(pa.Table.from_pylist(TABLE[:2]), "a1.parquet")
    rows = pickle.loads(pickle.dumps(read_rows(["b[1].jsonl", "a*"])))
    assert list(rows) == CHATS + TABLE[:2] + TABLE
    assert [rows.where(index) for index in range(len(rows))] == [
        *(f"b[1].jsonl, line {line}" for line in (2, 4, 6)),
        *(f"a1.parquet, row {row}" for row in (1, 2)),
        *(f"a2.csv, line {line}" for line in (2, 3, 6, 7)),
    ]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": [\n{"a": 3}\n{"a": 4}\n', "a.jsonl, line 3: .* not valid JSON"),
        ("a.jsonl", '{"a": 1}\n{"a": "cut', "line 2: .*Unterminated string"),
        ("a.jsonl", "{'a': 1}\n", "line 1: .*double quotes"),
        ("a.jsonl", '{"a": 1}\n"text"\n', "line 2: A row must be a JSON object"),
        ("a.jsonl", '{"a": 1}\n{"a": "\\ud83d"}\n', "line 2: .*half of a character"),
        ("a.jsonl", '[{"role": "user"}]\n[{"role": "user"}]\n', "line 2: .*after the end of a list"),
        ("a.json", '[{"a": 1},\n', "cut short"),
        ("a.json", pd.DataFrame(TABLE).to_json(), 'orient="records"'),
        ("a.json", json.dumps({"data": TABLE}), "whole table in one object"),
        ("a.json", "[]", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "a,b\n", "has no rows"),
        ("a.csv", table(";").encode("cp1252"), 'a.csv, line 3: .*not valid UTF-8.*"CSV UTF-8"'),
        ("a.csv", "a\r\ufffd\r".encode() + b"\xe9\r", "line 3: .*not valid UTF-8"),
        ("a.csv", 'a,b\n"1\n1",2\nHi, you,3\n', "line 4: .*3 cells, and the header has 2"),
        ("a.csv", "a,b\n1\n", "line 2: .*1 cells"),
        ("a.csv", 'a,b\n1,"open\n2,3\n', "line 2: .*not valid CSV"),
        ("a.csv", "a,b,a\n1,2,3\n", "two columns named 'a'"),
        ("a.csv", b"PK\x03\x04 a workbook", "binary data"),
        ("a.parquet", "version https://git-lfs", "not a whole Parquet file"),
        ("a.xlsx", "", "Cannot tell the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause_every_time(write, name, contents, message):
    for _ in range(2):
        with pytest.raises(DataError, match=message):
            read_rows(write(name, contents))


def test_a_gzip_file_that_was_cut_short_is_refused(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl(CHATS).encode())[:-20])
    with pytest.raises(DataError, match="not a whole gzip file"):
        read_rows("a.jsonl.gz")


def test_arrow_does_not_add_the_keys_of_other_rows():
    written = [{"messages": [{"role": "user", "content": "Hi"}, calling(**{name: 1})]} for name in "xy"]
    dataset = datasets.Dataset.from_list(written)
    assert dataset[0] != written[0]
    dataset.to_parquet("a.parquet")
    assert list(read_rows("a.parquet")) == list(read_rows(dataset.with_format("numpy"))) == written
    assert list(read_rows(dataset.select([1]))) == written[1:]


def test_a_json_column_keeps_its_nulls():
    written = [{"messages": [{"role": "user", "content": "Hi"}, calling(x=None)]}]
    dataset = datasets.Dataset.from_list(written, datasets.Features(messages=datasets.List(datasets.Json())))
    dataset.to_parquet("a.parquet")
    assert list(read_rows(dataset)) == list(read_rows("a.parquet")) == written


def test_a_datasets_transform_is_applied():
    dataset = datasets.Dataset.from_list(TABLE)
    assert list(read_rows(dataset)) == TABLE
    rows = read_rows(dataset.with_transform(lambda batch: {"text": batch["prompt"]}))
    assert list(rows) == [{"text": row["prompt"]} for row in TABLE]


def test_a_list_gives_its_own_rows():
    rows = read_rows([*CHATS, {"answer": np.int64(3)}])
    assert repr(list(rows)) == repr([*CHATS, {"answer": 3}])
    assert rows.where(2) == "row 2"
    with pytest.raises(DataError, match="row 1: A row must be a dict"):
        read_rows([CHATS[0], [CHATS[0]]])
    with pytest.raises(DataError, match="row 0: .*not a set"):
        read_rows([{"a": {1}}])


def test_columns_are_renamed(write):
    plain = read_rows(write("a.csv", table(",")))
    swapped = read_rows("a.csv", {"prompt": "completion", "completion": "prompt"})
    assert swapped[0] == {"prompt": "007", "completion": "NA"}
    assert next(iter(read_rows("a.csv", {"text": "prompt"}))) == {"text": "NA", "completion": "007"}
    assert swapped.fingerprint != plain.fingerprint
    with pytest.raises(DataError, match="'question', which no row has. The first row has 'prompt', 'completion'"):
        read_rows("a.csv", {"prompt": "question"})


def test_a_file_is_parsed_once_and_again_after_any_edit(write, monkeypatch):
    parsed, read_file = [], row_files.read_file
    monkeypatch.setattr(row_files, "read_file", lambda path: parsed.append(path) or read_file(path))
    first, again = read_rows(write("a.jsonl", '{"a": 1}')), read_rows("a.jsonl")
    assert (len(parsed), first.fingerprint) == (1, again.fingerprint)
    assert again.dataset.cache_files
    before = os.stat("a.jsonl")
    os.utime(write("a.jsonl", '{"a": 2}'), ns=(before.st_atime_ns, before.st_mtime_ns))
    edited = read_rows("a.jsonl")
    assert (list(first), list(edited)) == ([{"a": 1}], [{"a": 2}])
    assert edited.fingerprint != first.fingerprint


def test_a_file_that_changes_while_it_is_read_is_not_cached(write, monkeypatch):
    read_file = row_files.read_file
    with monkeypatch.context() as patch, pytest.raises(DataError, match="changed while"):
        patch.setattr(row_files, "read_file", lambda path: write("a.jsonl", '{"a": 2}') and read_file(path))
        read_rows(write("a.jsonl", '{"a": 1}'))
    assert list(read_rows(write("a.jsonl", '{"a": 1}'))) == [{"a": 1}]


def test_reading_needs_no_network(write, monkeypatch):
    tried = []
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: tried.append(address) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: tried.append(address))
    assert list(read_rows(write("a.jsonl", jsonl(CHATS)))) == CHATS
    assert not tried


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("missing/*.jsonl", ConfigError, "matches no local file"),
        (".", ConfigError, "is a folder"),
        ([], DataError, "empty"),
        (iter(TABLE), ConfigError, "list of dicts"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(TABLE)), ConfigError, r"split, such as \['train'\]"),
    ],
)
def test_a_source_without_rows_is_refused(source, error, message):
    with pytest.raises(error, match=message):
        read_rows(source)
