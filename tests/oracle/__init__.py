"""A brute-force evaluator, written from the documentation. It imports nothing from Fulmen.

To test a new operator, add a line to `operators.py`, or to `aggregates.py`. `strategies.py` then draws it.
"""
