import pytest

pytest.register_assert_rewrite("backends")

from backends import backend  # noqa: E402, F401
