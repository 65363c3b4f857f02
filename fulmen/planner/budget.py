"""These now live in `fulmen.planner.buffer`."""

from fulmen.planner.buffer import BUDGET, Budget, OverBudgetError, limited_to, work_of_row, work_of_value

__all__ = ["BUDGET", "Budget", "OverBudgetError", "limited_to", "work_of_row", "work_of_value"]
