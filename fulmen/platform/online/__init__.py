"""The online store: the event log's rows, grouped by lookup key, in LMDB or in Redis."""
