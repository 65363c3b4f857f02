"""Computing the values: stages, partitions, the records between them, and the tasks."""
