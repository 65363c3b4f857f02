"""The git commits that were released, so that the release of an earlier one can be told from new work.

A row has the project's folder in its repository, a commit, and the scope of the release: the names that it was asked
for as JSON, or null for the whole project. It also lists the commit's ancestors, since an old clone does not have the
commit and cannot ask git. A row goes once later commits have covered its scope.
"""

import json
from collections.abc import Callable, Sequence

from sqlalchemy import Connection, delete, insert, select, update

from fulmen.platform.registry.schema import released_commits

#: None stands for the whole project.
ReleaseScope = set[str] | None

#: How many ancestors of a commit are worth keeping. Beyond them, only a clone that has the commit knows.
MAX_ANCESTORS = 5_000
_DIGITS_KEPT = 12


class ReleasedCommits:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(self, folder: str, commit: str, ancestors: Sequence[str], scope: ReleaseScope) -> None:
        """`ancestors` leave out the commit itself."""
        row, earlier = released_commits.c, set(ancestors)
        listed = " ".join(ancestor[:_DIGITS_KEPT] for ancestor in ancestors)
        for id, text in self._connection.execute(select(row.id, row.scope).where(row.folder == folder)).all():
            is_it, old = (row.folder == folder, row.id == id), _read(text)
            if id == commit:
                # One of the two clones may have been shallow.
                listed = max(
                    listed, self._connection.execute(select(row.ancestors).where(*is_it)).scalar_one(), key=len
                )
                scope = None if scope is None or old is None else scope | old
            if id == commit or (id in earlier and (scope is None or (old is not None and old <= scope))):
                self._connection.execute(delete(released_commits).where(*is_it))
            elif id in earlier and old and scope and not old.isdisjoint(scope):
                self._connection.execute(update(released_commits).where(*is_it).values(scope=_text(old - scope)))
        values = {"folder": folder, "id": commit, "scope": _text(scope), "ancestors": listed}
        self._connection.execute(insert(released_commits), values)

    def after(self, folder: str, commit: str, is_later: Callable[[str], bool]) -> dict[str, ReleaseScope]:
        """Those that list the commit among their ancestors, or of which `is_later` knows that they descend from it."""
        row = released_commits.c
        query = select(row.id, row.scope, row.ancestors.contains(commit[:_DIGITS_KEPT])).order_by(row.id)
        rows = self._connection.execute(query.where(row.folder == folder, row.id != commit)).all()
        return {id: _read(scope) for id, scope, is_listed in rows if is_listed or is_later(id)}


def _read(text: str | None) -> ReleaseScope:
    return None if text is None else set(json.loads(text))


def _text(scope: ReleaseScope) -> str | None:
    return None if scope is None else json.dumps(sorted(scope))
