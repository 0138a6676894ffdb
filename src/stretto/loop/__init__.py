"""Fit, evaluate and predict: what happens between steps."""
