"""Building a run from the Trainer's arguments, and saving, resuming and exporting it. Read `build.py` first."""
