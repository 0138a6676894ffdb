"""The examples, on tiny local models."""

import csv
import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers as hf

from examples import banking77, finetune_gpt2
from tests.hugging_face.tiny import build
from tests.support import metrics_lines

WORDS = ["card", "lost", "fee", "why", "my", "rate"]


def saved(model, folder):
    model.save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    hf.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)


def write_questions(path, count):
    rows = [(f"{'my, ' * (row % 4)}{WORDS[row % 3]}", f"about_{WORDS[row % 3]}") for row in range(count)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *rows])


def test_the_language_model_example_reloads_an_export_that_gives_the_logged_loss(tmp_path, capsys):
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 100))
    places = [str(tmp_path / "text.txt"), "--model", saved(build("causal"), tmp_path / "model")]
    settings = ["--tokens", "640", "--context", "8", "--held-out", "0.2", "--precision", "fp32"]
    finetune_gpt2.main([*places, "--run-dir", str(tmp_path / "run"), *settings])
    before, logged, exported = re.findall(r"(?m)^(?:Loss|Best loss) [^:]*: +([\d.]+)", capsys.readouterr().out)
    assert float(before) > float(logged) == float(exported)
    assert [line["token"] for line in metrics_lines(tmp_path / "run") if "eval/loss" in line] == [160, 320, 480, 640]


def test_the_classifier_example_learns_and_reads_the_test_file_only_when_asked(tmp_path, capsys):
    model = saved(build("classification", hidden_size=32).bert, tmp_path / "model")
    arguments = [str(tmp_path), "--model", model, "--run-dir", str(tmp_path / "run"), "--precision", "fp32"]
    arguments += ["--lr", "0.02", "--duration", "6ep"]
    write_questions(tmp_path / "train.csv", 300)
    banking77.main(arguments)
    assert "held-out accuracy: 100.00% of 30 " in capsys.readouterr().out
    write_questions(tmp_path / "test.csv", 7)
    banking77.main([*arguments, "--test"])
    assert "test accuracy: 100.00% of 7 " in capsys.readouterr().out
    answer = hf.pipeline("text-classification", str(tmp_path / "run" / "best"), device="cpu")("fee")
    assert answer == [{"label": "about_fee", "score": pytest.approx(1, abs=0.4)}]


def test_the_distillation_example_teaches_one_student_and_not_its_control(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(banking77.__file__).parent)
    write_questions(tmp_path / "train.csv", 100)
    write_questions(tmp_path / "test.csv", 7)
    teacher = build("classification", hidden_size=32)
    teacher.config.id2label = {index: f"about_{word}" for index, word in enumerate(WORDS[:3])}
    places = ["--teacher", saved(teacher, tmp_path / "teacher"), "--run-dir", str(tmp_path)]
    importlib.import_module("distil_banking77").main([str(tmp_path), *places, "--duration", "12ep", "--lr", "0.02"])
    assert re.findall(r"(?m)^(\w+): test accuracy", capsys.readouterr().out) == ["teacher", "alone", "distilled"]
    alone, distilled = (metrics_lines(tmp_path / name)[-1] for name in ("alone", "distilled"))
    assert alone["eval/accuracy"] == 1 and "train/loss/teacher" in distilled.keys() - alone.keys()


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_the_examples_read_a_csv_file_as_a_spreadsheet_saves_it(tmp_path, separator):
    rows = [("NA", "007"), ('Lost; stolen,\n"gone"', "null")]
    table = [["", "", ""], ["", " Category", "TEXT"], [], *([1, intent, text] for text, intent in rows), ["", " ", ""]]
    with (path := tmp_path / "train.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(table)
    assert banking77.read(path) == rows
    path.write_text("text\nWhy; and how?\n")
    assert banking77.read(path, ["text"]) == [("Why; and how?",)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"text;label\nHi;a\n", r"one column 'category', but has \['text', 'label'\]"),
        (b"text,category\nHi, there,a\n", "Expected 2 fields in line 2, saw 3"),
        (b"text,category\nHi\n", "has no category"),
        (b"text,category\n", "no rows"),
        (b"text,category\n\xa3 5,a\n", "not UTF-8"),
    ],
)
def test_the_examples_name_what_is_wrong_with_a_csv_file(tmp_path, contents, message):
    (path := tmp_path / "train.csv").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        banking77.read(path)


def test_the_csv_reader_works_without_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    write_questions(tmp_path / "train.csv", 1)
    assert runpy.run_path(banking77.__file__)["read"](tmp_path / "train.csv") == [("card", "about_card")]
