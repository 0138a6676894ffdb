import io
import json
import math
import shutil
import sys

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image

from stretto import Callback, Checkpoints, ConfigError, Event
from stretto.algorithms import SAM
from stretto.state import Logger
from tests.processes import rank, run_on
from tests.support import Watch, batches, make_trainer

ODD = "../<b>é\n\ud83d*"


class Logs(Callback):
    def __init__(self, event, log):
        setattr(self, event, log)


def shade(value, size=2):
    return torch.full((1, size, size), value, dtype=torch.uint8)


def stored(run_dir):
    """What the log names, as (name, step, contents), having checked that the folder holds just those files."""
    files, root = fsspec.core.url_to_fs(str(run_dir))
    lines = map(json.loads, files.cat_file(f"{root}/metrics.jsonl").splitlines())
    entries = [entry for line in lines for entry in line.get("media_files", ())]
    assert set(files.find(f"{root}/media")) == {f"{root}/{entry['file']}" for entry in entries}
    read = {"table": json.loads, "images": lambda data: np.array(Image.open(io.BytesIO(data))).tolist()}
    return [
        (each["name"], each["step"], read[each["kind"]](files.cat_file(f"{root}/{each['file']}"))) for each in entries
    ]


def test_each_form_of_image_gives_the_right_pixels(tmp_path):
    colours = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    first = torch.from_numpy(colours).permute(2, 0, 1)
    cases = {
        "bytes": (first, colours),
        "batch": (first[None], colours),
        "channels last": (colours, colours),
        "pillow": (Image.fromarray(colours), colours),
        "unit": ((first / 255).requires_grad_(), colours),
        "dim": (torch.tensor([[0.2, 0.4]], dtype=torch.float64), [[51, 102]]),
        "tanh": (torch.tensor([[-1.0, -0.5, 1.0]]).bfloat16(), [[0, 64, 255]]),
        "mask": (torch.tensor([[True, False]]), [[255, 0]]),
        "spoilt": (torch.tensor([[math.nan, math.inf, -math.inf, 0.2]]), [[0, 255, 0, 51]]),
        "one range": ([torch.ones(1, 1), torch.full((1, 1), 5.0)], [[51, 128, 128, 255]]),
        "two sizes": ([shade(7, 1), shade(9)], [[7, 128, 128, 128, 9, 9], [128, 128, 128, 128, 9, 9]]),
        "grey and clear": (
            [shade(7, 1), torch.tensor([1, 2, 3, 4], dtype=torch.uint8).view(4, 1, 1)],
            [[[7, 7, 7, 255], [128, 128, 128, 255], [128, 128, 128, 255], [1, 2, 3, 4]]],
        ),
    }
    log = Logs("fit_end", lambda state, logger: [logger.log_images(name, each[0]) for name, each in cases.items()])
    make_trainer(callbacks=[log], run_dir=tmp_path).fit()
    assert stored(tmp_path) == [(name, 4, np.array(cases[name][1]).tolist()) for name in sorted(cases)]


def test_a_table_keeps_its_text_and_the_values_that_it_was_given(tmp_path):
    def log(state, logger):
        value, words = torch.tensor([1.0, math.nan]), ["a"]
        logger.log_table(ODD, [{ODD: ODD, "tensor": value, "words": words}, {"count": np.int64(3), "none": None}])
        logger.log_table("empty", [])
        value += 1
        words.clear()

    make_trainer(callbacks=[Logs("fit_start", log)], run_dir=tmp_path).fit()
    assert stored(tmp_path) == [
        (ODD, 0, [{ODD: ODD, "tensor": [1, "nan"], "words": ["a"]}, {"count": 3, "none": None}])
    ]


@pytest.mark.parametrize("remote", [False, True])
def test_a_resume_keeps_what_came_before_the_checkpoint_and_replaces_the_rest(tmp_path, remote):
    run_dir = f"memory://{tmp_path.name}/run" if remote else tmp_path

    def fit(attempt, *more):
        def log(state, logger):
            logger.log_images("a/b", shade(attempt + state.step, 1))
            logger.log_table("rows", [{"attempt": attempt}])

        arguments = {"max_duration": "6ba", "log_interval": "2ba", "checkpoints": Checkpoints(every="3ba")}
        make_trainer(callbacks=[Logs("batch_end", log), *more], run_dir=run_dir, **arguments).fit()

    with pytest.raises(ZeroDivisionError):
        fit(10, Watch(Event.BATCH_START, lambda state: 1 / (state.step - 5)))
    assert stored(run_dir)[-1] == ("rows", 5, [{"attempt": 10}])
    fit(20)
    attempts = dict(enumerate([10, 10, 10, 20, 20, 20], start=1))
    assert stored(run_dir)[::2] == [("a/b", step, [[attempt + step]]) for step, attempt in attempts.items()]
    assert stored(run_dir)[1::2] == [("rows", step, [{"attempt": attempt}]) for step, attempt in attempts.items()]


def test_calls_in_one_step_are_joined_and_repeated_passes_and_lone_evaluations_add_nothing(tmp_path):
    def log(name):
        return lambda state, logger: logger.log_table(name, [{"samples": len(state.batch[0])}])

    callbacks = [Logs("after_forward", log("train")), Logs("eval_batch_end", log("eval"))]
    data = {"eval_dataloader": batches(1, 3) + batches(1, 5), "max_duration": "1ba", "grad_accum": 2}
    trainer = make_trainer(callbacks=callbacks, algorithms=[SAM()], run_dir=tmp_path, **data)
    trainer.evaluate()
    trainer.fit()
    assert stored(tmp_path) == [("train", 0, [{"samples": 4}] * 2), ("eval", 1, [{"samples": 3}, {"samples": 5}])]


def test_too_many_images_are_cut_with_a_warning_and_the_users_own_files_stay(tmp_path):
    (own := tmp_path / "media" / "many" / "000000000009.png").parent.mkdir(parents=True)
    own.touch()
    log = Logs("fit_end", lambda state, logger: [logger.log_images("many", torch.ones(200, 1, 1, 1)) for _ in range(9)])
    with pytest.warns(RuntimeWarning, match="first 256 images"):
        make_trainer(callbacks=[log], run_dir=tmp_path).fit()
    own.unlink()
    assert (np.array(stored(tmp_path)[0][2]) == 255).sum() == 256


def log_on_each(run_dir):
    def log(state, logger):
        logger.log_table("own", [{"rank": rank()}])
        logger.log_images("same", shade(5, 1))
        if rank() == 1:
            logger.log_images("second", shade(6, 1))

    make_trainer(callbacks=[Logs("eval_end", log)], eval_dataloader=batches(2), run_dir=run_dir).fit()


def test_processes_shares_are_joined_unless_they_are_the_same(tmp_path):
    run_on(2, log_on_each, tmp_path)
    assert stored(tmp_path) == [("own", 4, [{"rank": 0}, {"rank": 1}]), ("same", 4, [[5]]), ("second", 4, [[6]])]


def test_mistakes_are_named(monkeypatch):
    logger = Logger()
    logger.log_table("taken", [{"a": 1}])
    for method, name, value, message in [
        (logger.log_images, "x", torch.zeros(8, 5, 5), r"shape \(8, 5, 5\).*images\[:, None\]"),
        (logger.log_images, "x", "cat.png", "include a str"),
        (logger.log_images, "taken", shade(1), "both images and a table"),
        (logger.log_images, 3, shade(1), "need a name"),
        (logger.log_table, "x", {"a": [1]}, "list of dicts"),
        (logger.log_table, "x", [{"a": object()}], "object under 'a'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            method(name, value)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ConfigError, match=r"stretto\[images\]"):
        logger.log_images("x", shade(1))


def test_a_log_that_is_set_aside_takes_its_files_along(tmp_path):
    def fit(value):
        logs = Logs("batch_end", lambda state, logger: logger.log_images("shade", shade(value)))
        make_trainer(max_duration="2ba", run_dir=tmp_path, callbacks=[logs]).fit()
        return stored(tmp_path)

    first = fit(1)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.warns(RuntimeWarning, match="are gone"):
        assert fit(2) != first
    assert stored(tmp_path / "set-aside" / "attempt") == first != []
