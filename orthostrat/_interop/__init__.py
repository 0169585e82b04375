"""Adapters for the tensors, parameters and libraries of other packages."""
