"""Recognises the checkpoints of other trainers, which a run can't resume from and must not silently start beside."""

import re
from collections.abc import Iterator

from stretto.errors import CheckpointError
from stretto.storage import Place

_NAMES = {
    "the Hugging Face Trainer": r"checkpoint-[0-9]+",
    "Lightning": r".+\.ckpt",
    "Accelerate": r"checkpoint_[0-9]+",
    "DeepSpeed": r"global_step[0-9]+",
    "Composer": r"(ep[0-9]+-ba[0-9]+|latest)-rank[0-9]+\.pt",
    "Megatron-LM": r"latest_checkpointed_iteration\.txt",
    "torchtitan": r"step-[0-9]+",
}
_FOLDERS = re.compile(r"checkpoints?|lightning_logs|version_[0-9]+")
"""The subfolders in which those trainers keep their checkpoints."""


def refuse_foreign_checkpoints(run_dir: Place) -> None:
    for place, trainer in _foreign_checkpoints(run_dir):
        raise CheckpointError(
            f"run_dir '{run_dir}' holds '{place}', which is named like a checkpoint of {trainer}. Stretto can't resume "
            "from it, and would start from step 0 beside it. Choose a new run_dir. To begin from its weights, load "
            "them into the model, or pass Checkpoints(weights_from=...)."
        )


def _foreign_checkpoints(folder: Place, depth: int = 3) -> Iterator[tuple[Place, str]]:
    for name in folder.names():
        for trainer, pattern in _NAMES.items():
            if re.fullmatch(pattern, name):
                yield folder / name, trainer
        if depth and _FOLDERS.fullmatch(name):
            yield from _foreign_checkpoints(folder / name, depth - 1)
