"""Reads users' files and tables by their declared types, and loads them."""
