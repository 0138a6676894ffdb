"""Keeps the tests from waiting for the disk. They save thousands of times, and none of them cuts the power."""

import os

real_fsync = os.fsync


def skip_syncs():
    """What is synced when is the subject of tests/checkpoint/test_durability.py, which watches the calls."""
    os.fsync = os.fstat  # It still refuses a closed descriptor.
