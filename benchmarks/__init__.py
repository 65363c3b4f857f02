"""`make bench`. Every figure is a ratio within one run, with the values checked on each side."""
