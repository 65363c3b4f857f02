"""One source's records, for the logic that all online stores share."""

import time

from fulmen.planner.reader import Index
from fulmen.platform.online.redis.claim import Claim
from fulmen.platform.online.redis.keyspace import place_of
from fulmen.platform.online.redis.markers import are_sound, oldest_state
from fulmen.platform.online.redis.records import RedisRecords
from fulmen.platform.online.redis.scripts import DELETE, PUT_STATE
from fulmen.platform.online.state import State


class RedisWriter:
    """Shards that disagree, or whose server has restarted, have no state, unless this writer is to mend them.

    One that mends starts from the oldest copy. It shows no state before `finish`: the shards that are ahead would fall
    back to it, and those that are behind would be served.
    """

    def __init__(self, claim: Claim, log: bytes | None, linger: float, sync_bytes: int, *, mends: bool) -> None:
        self.sync_bytes = sync_bytes
        self._claim, self._log, self._linger = claim, log, linger
        is_sound = are_sound(claim.markers)
        self._state = oldest_state(claim.markers) if is_sound or mends else None
        self._is_held_back = self._state is not None and not is_sound
        self._serial = max(marker.serial for marker in claim.markers)

    def state(self) -> State | None:
        return self._state

    def put_state(self, state: State) -> None:
        if self._state is None or state.space != self._state.space:
            self._is_held_back = False
        self._state = state
        if not self._is_held_back:
            self._show(state)

    def finish(self) -> None:
        """The source is level with the log."""
        if self._is_held_back and self._state is not None:
            self._show(self._state)

    def records(self, space: str, index: Index) -> RedisRecords:
        return RedisRecords(self._claim, space, index)

    def flush(self) -> None:
        """Every write has been sent and answered."""

    def keep_only(self, space: str | None) -> None:
        self._delete_all_but(space, retired_too=False)

    def scrub(self) -> None:
        """Deletes all that is not served: replaced chunks, and what a writer that was killed left behind."""
        self._delete_all_but(None if self._state is None else self._state.space, retired_too=True)

    def _delete_all_but(self, space: str | None, *, retired_too: bool) -> None:
        own = (space or "").encode()
        kept = {None, (own, False)} if retired_too else {None, (own, False), (own, True)}
        linger = self._linger
        for found in self._claim.scan(b":"):
            if doomed := [(shard, (suffix,), 0) for shard, suffix in found if place_of(suffix) not in kept]:
                # A request under way may still want chunks that were served until now.
                time.sleep(linger)
                linger = 0
                self._claim.run_for_each(DELETE, (), doomed)

    def _show(self, state: State) -> None:
        self._serial += 1
        self._claim.run_everywhere(PUT_STATE, state.to_bytes(), state.space, self._serial, self._log or b"")
