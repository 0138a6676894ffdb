"""Runs a past step again to find out what went wrong in it, for `Trainer.diagnose`."""

from stretto.diagnosis.result import Diagnosis, Sample

__all__ = ["Diagnosis", "Sample"]
