"""From graphs to configs, from configs to one plan, and running that plan. No I/O."""
