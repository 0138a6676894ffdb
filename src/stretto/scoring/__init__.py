"""Computes metrics from outputs and targets, in evaluation and in training."""
