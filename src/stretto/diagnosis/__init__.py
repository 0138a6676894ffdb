"""`Trainer.diagnose`: one past step, run again and looked into."""

from stretto.diagnosis.result import Diagnosis, Sample

__all__ = ["Diagnosis", "Sample"]
