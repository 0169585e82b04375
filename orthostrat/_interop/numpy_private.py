"""Every private or undocumented interface of NumPy that orthostrat relies on."""

from collections.abc import Mapping


def is_copy_of_scalar(array_interface: Mapping[str, object]) -> bool:
    """A NumPy scalar's `__array_interface__` points to a copy, so a write there would be lost."""
    return "__ref" in array_interface
