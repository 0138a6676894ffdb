"""Checkpoints: their format, and how they are written, found and read. Listing and verifying them needs no torch."""

from stretto.checkpoint.policy import Checkpoints, Rollback

__all__ = ["Checkpoints", "Rollback"]
