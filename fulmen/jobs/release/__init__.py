"""Releasing: compile the definitions, queue each change, validate it alone, and roll the good ones out.

api         what a command runs, and the choice of the worker for its changes
loader      runs the definition files, in child processes (importer)
diff        compares the definitions with the registry (classify, changes, sources, fields, weights)
sync        what --sync retires or holds
groups      keeps together the changes that ship as one: a retraining, or a field's new type
submit      queues what has changed
reverts     queues a rollback or a retirement
holds       tells a revert from an old checkout, by what git knows (checkout) and the commits that were released
lock        a model's columns, and the file that makes them the same in every registry
worker      takes queued changes through validation and model checks (validate, sample, model_checks)
hosts       runs a worker in a job or a server
rollout     takes the ready ones through each replica's gate, and commits them
report      tells the command what came of each

An ingest registers its source through source_finder.
"""
