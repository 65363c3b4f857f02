"""Training data: the serving plan, run over the event log as of each row's own time.

`jobs.backfill_api` turns a call's arguments into features and options. `run.run_backfill` then takes four steps:

1. Plan (`plan`). It reads the rows into blocks (`inputs`), takes a snapshot of each source (`sources`), and splits the
   features into one stage for each key that they look up by (`stages`).
2. Shuffle (`stage_run`, `tasks`). For each stage, rows and events are partitioned by its key (`partitioning`).
3. Compute (the same). The stage's program runs over each partition, and its values go back to their rows' blocks.
4. Write (`output`). Each block's values are put side by side, in a table or in a file with a `manifest`.

The `scheduler` runs the tasks of steps 2 and 3, in threads or on Ray.
"""
