"""The checks that run on data: a sample of stored rows, and a model's holdout."""
