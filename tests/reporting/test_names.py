"""What users call their metrics."""

import csv

import pytest
from torch.nn import functional as F

from stretto import Callback, ConfigError, Mean
from stretto.loggers import CSVLogger
from tests.support import batches, make_trainer, metrics_lines


class Logs(Callback):
    def __init__(self, values, event="batch_end"):
        setattr(self, event, lambda state, logger: logger.log_metrics(values))


@pytest.mark.parametrize("name", ["batch", "seconds", "discarded", "discarded_steps"])
def test_a_key_of_the_log_is_refused(name):
    with pytest.raises(ConfigError, match=f"can't be called '{name}'"):
        make_trainer(callbacks=Logs({name: 3})).fit()


@pytest.mark.parametrize(("name", "event"), [("train/loss", "batch_end"), ("eval/loss", "eval_end")])
def test_two_values_of_one_name_are_both_kept(name, event, tmp_path):
    make_trainer(eval_dataloader=batches(1), run_dir=tmp_path / "plain").fit()
    logs = Logs({name: 30, f"{name}_2": 40}, event)
    with pytest.warns(UserWarning, match=f"logged as '{name}', so the second is kept as '{name}_3'"):
        make_trainer(callbacks=logs, eval_dataloader=batches(1), run_dir=tmp_path / "both").fit()
    plain, both = (metrics_lines(tmp_path / run)[-1] for run in ("plain", "both"))
    assert [both[name], both[f"{name}_2"], both[f"{name}_3"]] == [plain[name], 40, 30]


def test_means_of_different_things_are_not_averaged_together():
    def loss(outputs, targets):
        return {"fit": F.cross_entropy(outputs, targets), "size": Mean(outputs.abs().mean(), weight=0)}

    with pytest.raises(ConfigError, match="both called 'size'"):
        make_trainer(loss=loss, metrics={"size": lambda outputs, targets: outputs.mean()}).evaluate(batches(1))
    with pytest.raises(ConfigError, match="A Mean called 'train/loss'"):
        make_trainer(callbacks=Logs({"train/loss": Mean(batches()[0][0].mean())})).fit()


def test_no_name_reaches_a_spreadsheet_as_a_formula_and_a_resume_finds_its_column(tmp_path):
    names = ["=1+1", "'=1+1", "+a", "-a", "@a", "\t=a", "'plain", "a=b"]
    for steps in (1, 2):
        logs = Logs({name: index for index, name in enumerate(names)})
        make_trainer(callbacks=[logs, CSVLogger()], max_duration=f"{steps}ba", run_dir=tmp_path).fit()
    with open(tmp_path / "metrics.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    columns = ["'" + name for name in names[:6]] + names[6:]
    assert [[float(row[column]) for column in columns] for row in rows] == [list(range(8))] * 2
    assert not set(names[2:6]) & set(rows[0])
