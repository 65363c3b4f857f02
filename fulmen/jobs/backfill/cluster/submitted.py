"""What runs as a backfill's own job: `python -m fulmen.jobs.backfill.cluster.submitted ORDER`.

It reports in lines of JSON on its standard output, which is the job's log.
"""

import json
import pickle
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path

from fulmen.errors import FulmenError, InputError
from fulmen.jobs.backfill.job import Job
from fulmen.jobs.backfill.options import BackfillReport
from fulmen.jobs.backfill.output.reuse import was_planned_here
from fulmen.jobs.backfill.progress import Progress
from fulmen.jobs.backfill.run import computed
from fulmen.jobs.backfill.space.site import Address
from fulmen.platform.unfinished import recorded

PREFIX = "fulmen backfill: "

_SECONDS_BETWEEN_LINES = 1


@dataclass(frozen=True)
class Order:
    job: Job
    address: Address
    #: Through the Jobs API, which has set RAY_ADDRESS. Any other job finds its Ray as a command would.
    is_on_cluster: bool


def _say(kind: str, content: object) -> None:
    print(PREFIX + json.dumps({kind: content}), flush=True)


def _carry_out(order: Order) -> BackfillReport:
    destination, said_at = order.job.destination, 0.0
    assert destination is not None

    def show(progress: Progress) -> None:
        nonlocal said_at
        if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            _say("progress", asdict(progress))

    if not was_planned_here(destination):
        raise InputError(f"The cluster does not see {destination.place}. Write to a bucket, or to a shared folder.")
    with destination.claimed(), closing(order.address.open()) as site, ExitStack() as stack:
        for folder in {site.shelf.folder, destination.work.folder}:
            stack.enter_context(recorded(site.settings, folder, order.job.manifest.sources))
        if order.is_on_cluster:
            from fulmen.platform.cluster import join

            join("auto")
        run = computed(order.job, site, show)
        run.write(None)
    return run.report


def _main(path: Path) -> int:
    order: Order = pickle.loads(path.read_bytes())
    if not order.is_on_cluster:
        path.unlink()
    try:
        _say("report", _carry_out(order).to_dict())
    except FulmenError as error:
        _say("error", [type(error).__name__, str(error)])
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1])))
