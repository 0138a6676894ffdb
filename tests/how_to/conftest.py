import copy
from types import ModuleType

import pytest

import stretto
from stretto import Trainer
from tests.test_docs import BLOCK, ROOT


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """A function that runs the program on a how-to page in an empty folder, and returns it as a module.

    The program stops before the text `until`. Its Trainers get the arguments `changes` in place of their own, and the
    module's `initial` is a copy of the last one's model from before training.
    """
    monkeypatch.chdir(tmp_path)

    def run(name, until="\0", **changes):
        def make_trainer(**arguments):
            page.initial = copy.deepcopy(arguments["model"])
            return Trainer(**arguments | {"device": "cpu", "progress": False} | changes)

        page, code = ModuleType(name), BLOCK.search((ROOT / f"docs/how-to/{name}.md").read_text("utf-8"))["code"]
        monkeypatch.setattr(stretto, "Trainer", make_trainer)
        exec(code.partition(until)[0], vars(page))
        return page

    return run
