"""Backfills logged requests, and finds out why those that differ do."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.jobs.backfill import replay
from fulmen.jobs.verify.compare import differing, magnitude
from fulmen.jobs.verify.hindsight import Hindsight
from fulmen.jobs.verify.report import MOST_EXAMPLES, Example, FeatureReport, VerifyReport
from fulmen.operators.types import from_micros
from fulmen.planner.config import Config
from fulmen.planner.program import Program
from fulmen.platform.request_log import Logged, Session
from fulmen.platform.request_log.records import WATERMARK
from fulmen.platform.stores import Stores
from fulmen.platform.udf.runner import UdfRunner

Rows = NDArray[np.int64]


class Replayer:
    def __init__(self, stores: Stores, report: VerifyReport) -> None:
        self._stores, self._report = stores, report
        self._position = stores.log.position()
        self._contents = stores.log.all_contents()
        with stores.registry.read() as registry:
            self._sources = registry.sources()

    def check(self, session: Session, rows: pa.Table, logged: Logged, configs: Mapping[str, Config]) -> None:
        """Adds what differs to the report. A value that was not ready when it was served has nothing to differ from."""
        values, ready = replay(self._stores, configs, pa.table(logged.fields), logged.times, self._position)
        suspects: dict[str, Rows] = {}
        for place, name in enumerate(configs):
            served = logged.values[name]
            differs = differing(served, values[name].combine_chunks(), magnitude(served)) | ~ready[:, place]
            if len(found := np.flatnonzero(differs & logged.ready[name])):
                found = self._verifiable(session, name, configs[name], found, logged.times)
            if len(found):
                suspects[name] = found
        if not suspects:
            return
        is_late = self._explained_by_late_rows(
            rows, logged, values, {name: configs[name] for name in suspects}, suspects
        )
        for name, found in suspects.items():
            feature = self._feature(name)
            late, real = found[is_late[name]], found[~is_late[name]]
            feature.late += len(late)
            feature.mismatches += len(real)
            read = configs[name].needs().fields
            for examples, some in ((feature.late_examples, late), (feature.examples, real)):
                for row in some[: MOST_EXAMPLES - len(examples)].tolist():
                    fields = {field: logged.fields[field][row].as_py() for field in read}
                    both = logged.values[name][row].as_py(), values[name][row].as_py()
                    examples.append(Example(fields, from_micros(int(logged.times[row])), session.release, *both))

    def _feature(self, name: str) -> FeatureReport:
        return self._report.features.setdefault(name, FeatureReport())

    def _verifiable(self, session: Session, name: str, config: Config, rows: Rows, times: NDArray[np.int64]) -> Rows:
        """Leaves out, and counts, the rows whose events are no longer what they were."""
        lost = np.zeros(len(rows), np.bool_)
        for index, (back, _) in Program("", {name: config.output}).reach.items():
            if (stored := self._contents.get(index.source)) is not None:
                lost |= session.generations[index.source] not in (None, stored.generation)
                lost |= stored.purged_before is not None and times[rows] - back < stored.purged_before
        self._feature(name).unverifiable += int(lost.sum())
        return rows[~lost]

    def _explained_by_late_rows(
        self, rows: pa.Table, logged: Logged, values: pa.Table, configs: Mapping[str, Config], suspects: dict[str, Rows]
    ) -> dict[str, NDArray[np.bool_]]:
        """True where the log as the replica saw it gives what was served, and the whole log what was backfilled."""
        program = Program("", {name: config.output for name, config in configs.items()})
        sources = sorted({index.source for index in program.reach})
        asked = np.unique(np.concatenate(list(suspects.values())))
        marks = [rows[WATERMARK + source].to_numpy()[logged.requests] for source in sources]
        by_marks: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for row in asked.tolist():
            by_marks[tuple(int(own[row]) for own in marks)].append(row)

        reader = Hindsight(self._stores.log, self._position, self._sources, program.needs.lookups)
        explained = {name: np.zeros(len(logged.times), np.bool_) for name in configs}
        with UdfRunner(self._stores.settings.udf_timeout, for_backfill=True) as udfs:

            def compute(some: Rows) -> pa.Table:
                tables = []
                for start in range(0, len(some), program.batch_rows):
                    batch = some[start : start + program.batch_rows]
                    fields = {field: column.take(batch) for field, column in logged.fields.items()}
                    tables.append(program.run_batch(fields, logged.times[batch], reader, udfs).to_arrow())
                return pa.concat_tables(tables)

            # All rows at once first, so that the reader goes through the log once for their keys.
            now, seen = compute(asked), []
            for watermarks, some in by_marks.items():
                reader.watermarks = dict(zip(sources, watermarks, strict=True))
                seen.append(compute(np.array(some)))
        then = pa.concat_tables(seen).take(np.argsort(np.concatenate(list(by_marks.values()))))
        for name in configs:
            served, scale = logged.values[name], magnitude(logged.values[name])
            as_served = ~differing(served.take(asked), then[name].combine_chunks(), scale)
            as_backfilled = ~differing(values[name].take(asked).combine_chunks(), now[name].combine_chunks(), scale)
            changed = differing(then[name].combine_chunks(), now[name].combine_chunks(), scale)
            explained[name][asked] = as_served & as_backfilled & changed
        return {name: explained[name][found] for name, found in suspects.items()}
