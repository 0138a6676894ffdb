"""Calling the model, taking its loss, and weighting that loss so that any split gives the same gradient."""
