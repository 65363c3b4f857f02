"""Training data: the serving plan, run over the event log as of each row's own time.

A run goes through these modules in turn:

1. `doors` reads the arguments, and `selection` finds the features that they name.
2. `checking` reads the `rows`, fixes the state of the `sources`, and refuses what cannot work.
3. `planning` cuts the features into stages, one for each lookup, and the rows into blocks. That makes a `job.Job`.
4. `job.Run` computes each stage: `sweeps` divides rows and events by key, and runs the plan over each partition.
   Its tasks run in threads or on a `cluster`, and pass tables to each other on a shelf in `space`.
5. `output` puts each block's values side by side, for the table or the file.

`run` strings steps 2 to 5 together.
"""
