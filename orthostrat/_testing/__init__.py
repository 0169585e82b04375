"""Runs a pytest test on several ranks, for the `ranks` and `gpus` marks."""
