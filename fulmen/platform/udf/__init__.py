"""Runs users' functions in worker processes, where one that hangs or crashes takes nothing else along."""
