"""Leaves out work that can't change the result: padding, prefixes that rows share, and logits that no label reads."""
