"""What a run reports: its log, its facts and its progress. Reading them back, in `history.py`, needs no torch."""
