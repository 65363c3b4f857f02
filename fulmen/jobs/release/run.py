"""A release from end to end."""

import getpass
from collections.abc import Sequence

from fulmen.jobs.release.loading.files import definition_files
from fulmen.jobs.release.report import ReleaseReport
from fulmen.jobs.release.selection import Target, load_selection
from fulmen.jobs.release.verdict import Verdict, judge
from fulmen.platform.registry import Writing
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores


def release(stores: Stores, targets: Sequence[Target], *, force: bool, dry_run: bool) -> ReleaseReport:
    """Makes every good feature among the targets live, in one transaction. A dry run stores nothing."""
    selection = load_selection(stores.settings, targets)
    files = definition_files(stores.settings.root)
    with stores.registry.read() as reading:
        verdict = judge(selection, reading, force=force, files=files)

    indexed: list[Source] = []
    while not dry_run and (verdict.shipping or verdict.sources):
        # A new key is indexed before a feature can ask for it. That can take long, so the registry is not held.
        if verdict.sources:
            stores.online.catch_up(stores.log, verdict.sources)
            indexed += verdict.sources
        with stores.registry.write() as writing:
            if writing.edits() != verdict.edits:
                # Someone else wrote in the meantime. Judging again under the lock means never losing that race twice.
                verdict = judge(selection, writing, force=force, files=files)
            if all(source in indexed for source in verdict.sources):
                return verdict.report(_store(verdict, writing, force))
    return verdict.report()


def _store(verdict: Verdict, registry: Writing, force: bool) -> int | None:
    registry.add_sources(verdict.sources)
    registry.add_request_fields(verdict.fields)
    return registry.add_release(verdict.shipping, author=_author(), forced=force) if verdict.shipping else None


def _author() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
