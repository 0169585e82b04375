"""Where the repository's files are."""

from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
STORED = TESTS / "stored"
ROOT = TESTS.parent
BENCHMARKS = ROOT / "benchmarks"
CSRC = ROOT / "csrc"
DOCS = ROOT / "docs"
EXAMPLES = ROOT / "examples"
