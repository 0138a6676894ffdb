import gzip
import json
import random
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from stretto import DataError
from stretto.data import TokenFiles
from stretto.storage import Place
from stretto.text import shards

START, END = 0, 1


def prose(words, seed=0):
    choices = ["the ", "cat", " sat", "on", "  ", "\n", "\n\n", ". ", "12345", "====", "é", "😀", "日本語", "</s>"]
    return "".join(random.Random(seed).choices(choices, k=words)) + "."


def make_tokenizer(kind="bytes"):
    """GPT-2's kind, or Llama 2's, which merges across spaces and puts a start token and a space before any text."""
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    core.train_from_iterator([prose(2000)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.fixture
def tokenize(command):
    def run(*arguments, tokenizer=None):
        (tokenizer or make_tokenizer()).save_pretrained("tokenizer")
        return command("tokenize", *arguments, "--tokenizer", "tokenizer", "--output", "out")

    return run


def written():
    return [np.load(path) for path in sorted(Path("out").iterdir())]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_the_shards_hold_the_tokenizers_ids_for_each_whole_document(tokenize, monkeypatch, kind):
    monkeypatch.setattr(shards, "_PIECE", 1024)
    monkeypatch.setattr(shards, "_BATCH", 3000)
    tokenizer, documents = make_tokenizer(kind), [prose(5000, 1), prose(3000, 2), prose(5, 3), "007"]
    Path("a.txt").write_bytes(documents[0].replace("\n", "\r\n").encode("utf-8-sig"))
    rows = [{"text": text} for text in (documents[1], " ", "", documents[2] + "</s>")]
    Path("b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    Path("c.csv").write_text("id;text\n1;007\n")
    status, out, _ = tokenize("a.txt", "[bc].*", "--shard-tokens", 1000, tokenizer=tokenizer)
    expected = [token for text in documents for token in [*tokenizer.encode(text), END]]
    assert status == 0 and f"{len(expected):,} tokens" in out
    assert np.concatenate(written()).tolist() == expected
    assert {(len(shard), shard.dtype.name) for shard in written()[:-1]} == {(1000, "uint16")}
    assert TokenFiles("out/*.npy", 100, pairs=False)[12]["input_ids"].tolist() == expected[1200:1300]


@pytest.mark.parametrize(("size", "dtype"), [(2**16, "uint16"), (2**16 + 1, "uint32")])
def test_the_type_holds_the_whole_vocabulary(tokenize, size, dtype):
    core = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(size)}, unk_token="<2>"))
    Path("a.csv").write_text(f"body\n<{size - 1}>\n")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<1>")
    assert tokenize("a.csv", "--column", "body", "--shard-tokens", 2, tokenizer=tokenizer)[0] == 0
    assert [(shard.tolist(), shard.dtype.name) for shard in written()] == [([size - 1, END], dtype)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"body": "a"}', "a.jsonl, line 3: The row has no 'text', but has 'body'"),
        ('{"text": null}', "a.jsonl, line 3: 'text' must be text"),
        ('{"text": "\\ud83d"}', "a.jsonl, line 3: The text has half of a character"),
        ('{"text": "a', "a.jsonl, line 3: The row that starts here is not valid JSON"),
    ],
)
def test_a_bad_row_is_named_and_leaves_no_shard(tokenize, monkeypatch, row, message):
    monkeypatch.setattr(shards, "_BATCH", 1)
    Path("a.jsonl").write_text('{"text": "the cat sat"}\n' * 2 + row)
    status, _, error = tokenize("a.jsonl", "--shard-tokens", 2)
    assert status == 2 and message in error
    assert written() == []


def test_earlier_shards_are_neither_replaced_nor_added_to(tokenize):
    Path("a.txt").write_text(prose(50))
    assert tokenize("a.txt", "--shard-tokens", 10)[0] == 0
    before = [shard.tolist() for shard in written()]
    status, _, error = tokenize("a.txt")
    assert status == 2 and "already holds 'shard-000000.npy'" in error
    assert [shard.tolist() for shard in written()] == before


def test_a_kill_at_any_moment_leaves_no_shards_that_pass_for_all_of_them(tokenize, monkeypatch):
    move_to, moments = Place.move_to, []

    def copy_then_move(file, target):
        moments.append(shutil.copytree("out", f"killed-{len(moments)}"))
        move_to(file, target)

    monkeypatch.setattr(Place, "move_to", copy_then_move)
    Path("a.txt").write_text(prose(50))
    assert tokenize("a.txt", "--shard-tokens", 10)[0] == 0
    assert len(moments) > 3 and len(TokenFiles("out/*", 10, pairs=False)) == sum(map(len, written())) // 10
    for pattern in (f"{moments[0]}/.draft-*/*.npy", *(f"{moment}/*.npy" for moment in moments[2:])):
        with pytest.raises(DataError, match="only a part of its shards"):
            TokenFiles(pattern, 5)


def test_an_interrupted_move_is_refused_by_the_reader_and_by_the_next_command(tokenize, monkeypatch):
    move_to = Place.move_to

    def fail_at_third(file, target):
        if file.name == "shard-000002.npy":
            raise OSError("No room")
        move_to(file, target)

    monkeypatch.setattr(Place, "move_to", fail_at_third)
    Path("a.txt").write_text(prose(50))
    assert "No room" in tokenize("a.txt", "--shard-tokens", 10)[2]
    with pytest.raises(DataError, match="only a part of its shards"):
        TokenFiles("out/*.npy", 5)
    assert "still running or was stopped" in tokenize("a.txt")[2]


def test_what_cannot_give_shards_is_refused(tokenize, command):
    Path("blank.txt").write_text("\n")
    assert "hold no text" in tokenize("blank.txt")[2]
    assert "matches no local file" in tokenize("missing.txt")[2]
    Path("a.jsonl.zst").write_bytes(b"\x28\xb5\x2f\xfd\x04")
    assert "Unpack it" in tokenize("a.jsonl.zst")[2]
    assert "Cannot load the tokenizer" in command("tokenize", "blank.txt", "--tokenizer", "./no", "--output", "out")[2]
    Path("weights").mkdir()
    Path("weights/config.json").write_text('{"model_type": "gpt2"}')
    assert "no vocabulary" in command("tokenize", "blank.txt", "--tokenizer", "weights", "--output", "out")[2]
    endless = make_tokenizer()
    endless.eos_token = None
    assert "no end token" in tokenize("blank.txt", tokenizer=endless)[2]
    assert written() == []


def test_memory_does_not_grow_with_a_document(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_PIECE", 2**12)
    monkeypatch.setattr(shards, "_BATCH", 2**13)
    tokenizer, peaks = make_tokenizer(), []
    for repeats in (1, 8):
        (tmp_path / "a.txt").write_text(prose(15_000).replace("\n", " ") * repeats, "utf-8")
        tracemalloc.start()
        shards.write_shards(shards.tokenize_files([tmp_path / "a.txt"], tokenizer, "text"), tmp_path, 10**8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
