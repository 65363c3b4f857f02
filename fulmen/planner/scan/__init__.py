"""A scan computes the aggregates of one lookup: it groups requests, reads events, filters and aggregates."""
