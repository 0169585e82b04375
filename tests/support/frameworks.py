"""Marks that skip a test where a framework is not installed, without importing it."""

import importlib.util

import pytest

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
needs_paddle = pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs paddle")
