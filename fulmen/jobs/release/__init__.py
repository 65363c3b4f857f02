"""Releasing: load the definitions, queue each change, judge it alone, and roll the good ones out.

`commands` has the steps, and `cluster.dispatch` chooses the process that runs them. In order:

    selection       runs the files that the arguments stand for (targets, loading/)
    verdict         decides what joins the queue, with no rows read (triage, validation, new_changes, due_sources)
    queue_runner    tries queued changes on rows, and before the models' checks (docket, checks/)
    rollout         takes the ready ones through the replicas' gates, and commits them (screening, cluster.fleet)
    outcome         tells the command what came of each
"""
