"""What authors write: sources, expressions and features. It loads neither Ray nor Numba."""
