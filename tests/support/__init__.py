"""Helpers that tests of several subjects share, and that some benchmarks use too."""
