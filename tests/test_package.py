import subprocess
import sys
from importlib import metadata, resources

import pytest

import stretto

ERRORS = {"ConfigError", "ConflictError", "StateAccessError", "DataError", "NonFiniteError", "CheckpointError"}
EXPORTS = {
    *["Trainer", "State", "Event", "Algorithm", "Callback", "Access", "Loader", "BatchSpec", "ComposableScheduler"],
    *["Time", "TimeUnit", "Timer", "Timestamp", "Precision", "LossScaler", "LossScaleOptions", "LossScaleState"],
    *["Chain", "Mean", "Phase", "Checkpoints", "Rollback", "StrettoError", *ERRORS],
}
SLOW_TO_IMPORT = {"fsspec", "rich", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"}


def test_the_exports_are_exactly_the_public_names_and_each_loads():
    assert set(stretto.__all__) == EXPORTS <= set(dir(stretto))
    assert {getattr(stretto, name).__name__ for name in EXPORTS} == EXPORTS


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Trainor"):
        _ = stretto.Trainor


def test_every_error_is_a_stretto_error():
    assert all(issubclass(getattr(stretto, name), stretto.StrettoError) for name in ERRORS)
    assert issubclass(stretto.ConfigError, ValueError)


def test_the_package_is_typed_and_knows_its_version():
    assert resources.files(stretto).joinpath("py.typed").is_file()
    assert stretto.__version__ == metadata.version("stretto")


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("stretto.Time(1, 'ep'), stretto.Timer(), stretto.Event, stretto.Access()", {"torch", "numpy"}),
        ("stretto.Trainer", {"typer", "pydantic", "ruamel", "transformers", "torchmetrics", *SLOW_TO_IMPORT}),
    ],
)
def test_a_name_loads_only_what_it_needs(code, absent):
    command = [sys.executable, "-c", f"import stretto, sys; {code}; print(*sys.modules)"]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "stretto" in loaded and not loaded & absent
