"""The programs that fine-tune an image model and Whisper, against plain loops and across a resume."""

import math

import pytest
import torch
from torch.nn import functional as F

from stretto import Event
from stretto.data.targets import with_plain_targets
from tests.support import Watch, assert_same_bits, metrics_lines


def each_batch():
    return Watch(Event.BEFORE_FORWARD, lambda state: with_plain_targets(state.batch))


def test_the_image_model_trains_as_in_a_plain_loop(run_page):
    trained = run_page("image-model", callbacks=[batches := each_batch()]).model
    plain = run_page("image-model", until="trainer =")
    model, optimizer, right = plain.model, torch.optim.AdamW(plain.groups, fused=True), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / 12)) / 2)
    for batch in batches.seen:
        optimizer.zero_grad()
        logits = model(batch["pixel_values"]).logits
        F.cross_entropy(logits, batch["labels"], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
        right.append((logits.argmax(1) == batch["labels"]).float().mean().item())
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
    assert not trained.resnet.embedder.embedder.normalization.running_mean.any()
    expected = {end: sum(right[start:end]) / (end - start) for start, end in ((0, 4), (4, 8), (8, 10), (10, 12))}
    assert {line["batch"]: line["train/accuracy"] for line in metrics_lines("runs/resnet")} == pytest.approx(expected)


def edits(first, second):
    if not first or not second:
        return len(first) + len(second)
    changed = edits(first[1:], second[1:]) + (first[0] != second[0])
    return min(changed, edits(first[1:], second) + 1, edits(first, second[1:]) + 1)


def test_whisper_trains_and_is_scored_as_in_a_plain_loop(run_page):
    trained = run_page("whisper", callbacks=[batches := each_batch()]).model
    plain = run_page("whisper", until="trainer =")
    model, clips, rates = plain.model, plain.clips[32:], []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    for step, batch in enumerate(batches.seen, 1):
        optimizer.zero_grad()
        model.train()(**batch).loss.backward()
        optimizer.step()
        if not step % 8:
            tokens = model.eval().generate(torch.stack([clip["input_features"] for clip in clips]), max_new_tokens=4)
            texts = plain.tokenizer.batch_decode(tokens, skip_special_tokens=True)
            pairs = [(text.split(), clip["text"].split()) for text, clip in zip(texts, clips, strict=True)]
            rates.append(sum(edits(*pair) for pair in pairs) / sum(len(said) for _, said in pairs))
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
    assert [line["eval/wer"] for line in metrics_lines("runs/whisper") if "eval/wer" in line] == pytest.approx(rates)
    assert rates[-1] < rates[0]


@pytest.mark.parametrize(("page", "step"), [("image-model", 6), ("whisper", 11)])
def test_the_program_resumes_to_the_same_bits(run_page, page, step):
    stop = Watch(Event.BATCH_END, lambda state: state.timestamp.batch == step and state.request_stop())
    whole = run_page(page, run_dir="whole").model
    assert run_page(page, run_dir="broken", callbacks=[stop]).trainer.state.timestamp.batch == step
    assert_same_bits(run_page(page, run_dir="broken").model, whole)
    logs = [[line | {"seconds": 0} for line in metrics_lines(name)] for name in ("whole", "broken")]
    assert logs[0] == logs[1]
