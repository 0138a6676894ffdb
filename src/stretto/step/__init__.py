"""The training step, its inputs and its extra passes. Read `step.py` first."""
