"""How the store lies in Redis: the names of its keys, and the Lua scripts that read and write them.

A source is cut into shards, each of which lies in one slot of a cluster:

    <prefix>:{<tag>}:<source>              a shard's marker: a hash with the source's state and the writer's token
    <marker>:<space>:<index>:<key>         a hash of the key's head, and of its chunks by ID
    <marker>:<space>:retired:<chunk ID>    a chunk that was replaced, kept a while for requests under way
    <marker>:<space>:retired:journal-<W>   a hash of the heads and chunks that a sync has changed, as at the watermark W
    <marker>:<space>:keys:                 a hash of every <index>:<key>: its head if that is a small tail, else empty
    <marker>:lock                          in the first shard: who writes the source

A key with a small tail has no hash of its own, which would take more memory than its rows.
Tags are four digits. <source> and <index> are hashes of the names, in hexadecimal.

Each script but READ_REQUEST works on one shard, at one instant. KEYS[1] is the shard's marker, and ARGV[1] the server's
epoch. The marker's field 'life' has the epoch in which the shard was last claimed, and 'vouched' the one in which its
state was last verified. In both, the server's count of evicted keys follows the epoch.

A request may go by a lower watermark than its shard has reached, so a journal stays for a while after its sync. The
marker's field 'journal' has the watermark of the newest, and each has that of the one before in its empty field.
"""

import hashlib
import json
import re
import struct
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import NamedTuple
from zlib import crc32

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from fulmen.platform.online.index import (
    ENTRY_BYTES,
    FIRST_TIME,
    ID,
    LAST_TIME,
    LONG_HISTORY_CHUNKS,
    READABLE_FORMATS,
    ROWS,
    TAIL_ID,
)

FORMAT = READABLE_FORMATS[-1]
#: The most primaries that a cluster can put to use. A lookup of many keys, and a commit, make a call for each shard.
CLUSTER_SHARDS = 64
_NAME_DIGITS = 16
#: In a pattern, the hash of any name.
ANY_NAME = b"?" * _NAME_DIGITS

#: The error of a writer whose fencing token is no longer the shard's.
FENCED = "FENCED"
#: In the answer to a read, it stands for a key that the server has had and lost.
LOST = -1
#: What reading a key counts for against a call's budget of bytes, beside its chunks.
BYTES_OF_A_KEY = 512
#: A larger head has a hash of its own, so that a list stays small enough to move between the nodes of a cluster.
SMALL_HEAD_BYTES = 1024

Argument = bytes | str | int


class Keyspace:
    """The names of one source's keys."""

    def __init__(self, prefix: str, name: bytes, shards: int) -> None:
        """`name` is the hash of the source's name."""
        #: By shard.
        self.markers = [b"%s:{%s}:%s" % (prefix.encode(), tag, name) for tag in shard_tags(shards)]
        self.any_marker = b"%s:{????}:%s" % (prefix.encode(), name)
        self._shards = {marker: shard for shard, marker in enumerate(self.markers)}

    def shard_of(self, key: bytes) -> int:
        return crc32(key) % len(self.markers)

    def by_shard(self, keys: Sequence[bytes]) -> dict[int, list[int]]:
        """The positions of each shard's keys."""
        if len(self.markers) == 1:
            return {0: list(range(len(keys)))}
        found: dict[int, list[int]] = {}
        for number, key in enumerate(keys):
            found.setdefault(self.shard_of(key), []).append(number)
        return found

    def split(self, name: bytes) -> tuple[int, bytes] | None:
        """The shard of a key that starts with `any_marker`, and what follows its marker."""
        size = len(self.any_marker)
        shard = self._shards.get(name[:size])
        return None if shard is None else (shard, name[size:])


def place_of(suffix: bytes) -> tuple[bytes, bool] | None:
    """By what follows a key's marker: its space, and whether it is a retired chunk. The lock has no place."""
    found = re.match(rb":([^:]+):([^:]+):", suffix)
    return (found[1], found[2] == b"retired") if found else None


@cache
def name_hash(*names: str) -> bytes:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:_NAME_DIGITS].encode()


@cache
def shard_tags(shards: int) -> list[bytes]:
    """One in each equal range of slots, so that nodes with equal ranges get equal shares."""
    found: dict[int, bytes] = {}
    numbers = count()
    while len(found) < shards:
        tag = b"%04d" % next(numbers)
        found.setdefault(key_slot(tag) * shards // REDIS_CLUSTER_HASH_SLOTS, tag)
    return [found[shard] for shard in range(shards)]


class Script(NamedTuple):
    text: bytes
    digest: bytes


def _script(flags: str, *parts: str) -> Script:
    text = "\n".join([f"#!lua flags={flags}" if flags else "#!lua", "local marker = KEYS[1]", *parts]).encode()
    return Script(text, hashlib.sha1(text, usedforsecurity=False).hexdigest().encode())


# ARGV[2] is the writer's token. The epoch is part of the fence, since a snapshot may bring an old token back.
_CHECK_TOKEN = f"""
local held = redis.call('HMGET', marker, 'fence', 'life', 'space')
if held[1] ~= ARGV[2] or string.match(held[2], '%S+') ~= ARGV[1] then return redis.error_reply('{FENCED} writer') end
local live_space = held[3]
"""

# Only writers count evictions. A reader notices an evicted key by the list below.
_EVICTIONS = r"""
local function epoch_and_evictions()
  return ARGV[1] .. ' ' .. string.match(redis.call('INFO', 'stats'), '\nevicted_keys:(%d+)')
end
"""

_MARKER_FIELDS = "'format', 'state', 'vouched', 'serial', 'log'"
_MARKER = f"redis.call('HMGET', marker, {_MARKER_FIELDS})"

# Redis evicts whole keys, and forgets that it has at a restart or a CONFIG RESETSTAT. So each space lists its keys in
# one hash, with an empty field to show that the list itself is not lost. A key that is neither there nor listed has
# never had a row. The marker's 'listed' has the space whose list has been begun.
# `stored_head` gives a head or false, and whether the key is lost.
_LISTS = """
local is_list_lost
local function stored_head(space, entry)
  local start = marker .. ':' .. space .. ':'
  local listed = redis.call('HGET', start .. 'keys:', entry)
  if listed == '' then
    local head = redis.call('HGET', start .. entry, 'head')
    return head, not head
  end
  if not listed and is_list_lost == nil then is_list_lost = not redis.call('HGET', start .. 'keys:', '') end
  return listed, not listed and is_list_lost
end
"""
_ONLY_TAIL = r"local function has_only_tail(head) return #head >= 8 and string.sub(head, 5, 8) ~= '\0\0\0\0' end"

_IS_READABLE = "(" + " or ".join(f"format == '{stamp.decode()}'" for stamp in READABLE_FORMATS) + ")"

# A state's first sequence number is its watermark. `journals` gives those that a reader at a watermark has to consult,
# oldest first, and `journaled` a head or a chunk from the first of them that has it.
_JOURNALS = """
local function watermark_of(state) return string.match(state or '', '"last_sequence": ?(%d+)') or '0' end
local function journal_name(space, watermark) return marker .. ':' .. space .. ':retired:journal-' .. watermark end
local function journals(space, newest, watermark)
  local names, at = {}, newest
  while at and at ~= '' and tonumber(at) >= tonumber(watermark) do
    table.insert(names, 1, journal_name(space, at))
    at = redis.call('HGET', names[1], '')
    if not at then return nil end
  end
  return names
end
local function journaled(names, field)
  for _, name in ipairs(names) do
    local value = redis.call('HGET', name, field)
    if value then return value end
  end
  return false
end
"""

# A shard with no state is not served, and the next writer rebuilds the source.
_INVALIDATE = "redis.call('HDEL', marker, 'state', 'space', 'vouched')"

SURVEY = _script("no-writes", f"return {_MARKER}")


def _place(entry: str, word: int) -> str:
    """Lua for where a word of an entry starts in a head. A call of a function would take longer than the read."""
    return f"{1 + 8 * (1 + word)} + {ENTRY_BYTES} * ({entry})"


def _word(entry: str, word: int) -> str:
    return f"unpack_word('<i8', head, {_place(entry, word)})"


# `open` gives a shard's space if that can be read, and a text that changes with its state.
# `find` then gives a key's head, or a list of that and the chunks that `find_chunks` will most likely want, each after
# its ID. It leaves out those whose IDs are in `known`. A key with such chunks is not looked for in the list.
# Lua's numbers are doubles, which round large times, so every comparison errs towards sending a chunk.
# A key whose chunks exceed the budget of bytes by themselves comes without them.
_HEADS = f"""
local index, with_previous, since, before, rows_since, last_rows, budget
local spent, known, kept = 0, '', {{}}
local tail_id = struct.pack('<i8', {TAIL_ID})
local unpack_word, substring = struct.unpack, string.sub
{_ONLY_TAIL}

local function entries_before(head, count, word, limit)
  local low, high, first = 0, count, 9 + 8 * word
  while low < high do
    local middle = low + high
    middle = (middle - middle % 2) / 2
    if unpack_word('<i8', head, first + {ENTRY_BYTES} * middle) < limit then low = middle + 1 else high = middle end
  end
  return low
end

local function first_wanted(head, count)
  if with_previous then return math.max(0, entries_before(head, count, {FIRST_TIME}, since) - 1) end
  return entries_before(head, count, {LAST_TIME}, since)
end

local function first_beside_tiles(head, count)
  local first = rows_since < before and entries_before(head, count, {LAST_TIME}, rows_since) or count
  if last_rows == 0 then return first end
  local entry, left = entries_before(head, count, {LAST_TIME}, before), last_rows
  while entry > 0 and left > 0 do entry, left = entry - 1, left - {_word("entry - 1", ROWS)} end
  return math.min(first, entry)
end

local function history(name, head)
  local count = #head >= 8 and unpack_word('<i8', head)
  if not count or 8 + count * {ENTRY_BYTES} > #head then return head end
  local first, size, found = first_wanted(head, count), 0
  if rows_since and count - first > {LONG_HISTORY_CHUNKS}
    and {_word(f"first + {LONG_HISTORY_CHUNKS}", FIRST_TIME)} < before then
    first = first_beside_tiles(head, count)
  end
  for entry = first, count - 1 do
    if {_word("entry", FIRST_TIME)} > before then break end
    local at = {_place("entry", ID)}
    local id = substring(head, at, at + 7)
    if id ~= tail_id and not string.find(known, id, 1, true) then
      found, size = found or {{head}}, size + redis.call('HSTRLEN', name, id)
      if size > budget then return head end
      found[#found + 1], found[#found + 2] = id, false
    end
  end
  for at = 2, found and #found or 0, 2 do
    local chunk = redis.call('HGET', name, found[at]) or journaled(kept, found[at])
    found[at + 1], spent = chunk, spent + (chunk and #chunk or 0)
  end
  return found or head
end

local function open(watermark)
  local format, verified, serial, space, journal =
    unpack(redis.call('HMGET', marker, 'format', 'vouched', 'serial', 'space', 'journal'))
  kept, is_list_lost = {{}}, nil
  if not (space and {_IS_READABLE}) then return nil, '' end
  if journal then
    kept = journals(space, journal, watermark ~= '' and watermark or watermark_of(redis.call('HGET', marker, 'state')))
  end
  return space, space .. ' ' .. (serial or '') .. ' ' .. (verified or '')
end

local function find(space, key)
  local entry = index .. ':' .. key
  local name, is_lost = marker .. ':' .. space .. ':' .. entry
  local head = kept[1] and journaled(kept, entry) or known ~= '' and redis.call('HGET', name, 'head')
  if not head then head, is_lost = stored_head(space, entry) end
  spent = spent + {BYTES_OF_A_KEY} + (head and #head or 0)
  if not head then return is_lost and {LOST} end
  return has_only_tail(head) and head or history(name, head)
end
"""
_REQUIRE_JOURNALS = (
    "if not kept then return redis.error_reply('CHANGED rows were changed or erased under the request') end"
)

# The marker, then what is found of each key, as at the watermark ARGV[8] or else at the shard's own.
# All other clients wait while a script runs. So it stops once it has spent its budget, and the caller asks again for
# the remaining keys.
READ = _script(
    "no-writes",
    _LISTS,
    _JOURNALS,
    _HEADS,
    f"""
index, with_previous = ARGV[2], ARGV[3] == '1'
since, before, rows_since = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
budget, last_rows = tonumber(ARGV[7]), tonumber(ARGV[9])
local space = open(ARGV[8])
{_REQUIRE_JOURNALS}
local answer = {{{_MARKER}}}
for number = 10, space and #ARGV or 0 do
  answer[number - 8] = find(space, ARGV[number])
  if spent >= budget then break end
end
return answer
""",
)

#: One fetch for READ_REQUEST: its source's number, `with_previous`, `last_rows`, whether it has `rows_since`, its
#: three times as for a request at time zero, and the hash of its index.
REQUEST_FETCH = struct.Struct(f"<7d{_NAME_DIGITS}s")

# All fetches of one request, on a single server. ARGV has the request's time, the budget of each key, the fetches end
# to end, the version of the markers that the caller knows, the keys, the known IDs of each, and the sources' markers.
# It gives the markers' version, what is found, and the markers' fields if that version is another.
READ_REQUEST = _script(
    "no-writes",
    _LISTS,
    _JOURNALS,
    _HEADS,
    f"""
local at, count = tonumber(ARGV[2]), #ARGV[4] / {REQUEST_FETCH.size}
local version, spaces, journals_of, found, first_marker = {{}}, {{}}, {{}}, {{}}, 6 + 2 * count
budget = tonumber(ARGV[3])
for source = 1, #ARGV - first_marker + 1 do
  marker = ARGV[first_marker + source - 1]
  spaces[source], version[source] = open('')
  {_REQUIRE_JOURNALS}
  journals_of[source] = kept
end
for number = 1, count do
  local source, previous, has_rows_since
  source, previous, last_rows, has_rows_since, since, before, rows_since, index =
    struct.unpack('<dddddddc{_NAME_DIGITS}', ARGV[4], 1 + (number - 1) * {REQUEST_FETCH.size})
  with_previous, since, before = previous == 1, since + at, before + at
  rows_since = has_rows_since == 1 and rows_since + at
  marker, kept = ARGV[first_marker + source - 1], journals_of[source]
  known, is_list_lost = ARGV[5 + count + number], nil
  found[number] = not spaces[source] and {LOST} or find(spaces[source], ARGV[5 + number])
end
local answer = {{ARGV[1] .. ',' .. table.concat(version, ','), found}}
for number = first_marker, answer[1] == ARGV[5] and 0 or #ARGV do
  marker = ARGV[number]
  answer[#answer + 1] = {_MARKER}
end
return answer
""",
)

# Chunks of one key by their IDs. Like READ, it stops once it has spent its budget of bytes, ARGV[5].
# ARGV[6] is the reader's watermark.
READ_CHUNKS = _script(
    "no-writes",
    _JOURNALS,
    """
local space = marker .. ':' .. ARGV[2] .. ':'
local name, chunks = space .. ARGV[3] .. ':' .. ARGV[4], {}
local left = tonumber(ARGV[5])
for number = 7, #ARGV do
  local id = ARGV[number]
  local chunk = redis.call('HGET', name, id) or redis.call('GET', space .. 'retired:' .. id)
    or journaled(journals(ARGV[2], redis.call('HGET', marker, 'journal'), ARGV[6]) or {}, id)
  chunks[number - 6], left = chunk, left - (chunk and #chunk or 0)
  if left <= 0 then break end
end
return chunks
""",
)

# A reader calls this when it finds that a key of the space ARGV[2] is lost.
INVALIDATE = _script("allow-oom", f"if redis.call('HGET', marker, 'space') == ARGV[2] then {_INVALIDATE} end")

FORGET_STATE = _script("allow-oom", _CHECK_TOKEN, _INVALIDATE, "return redis.call('HDEL', marker, 'listed', 'log')")

# Takes or renews the lock for ARGV[3] milliseconds, or gives it up with 0. redis-py's Lock cannot be taken on a full
# server, where a writer has to be able to delete what a failed rebuild has left.
LOCK = _script(
    "allow-oom",
    """
local lock = marker .. ':lock'
local holder = redis.call('GET', lock)
if holder and holder ~= ARGV[2] then return 0 end
if ARGV[3] == '0' then redis.call('DEL', lock) else redis.call('SET', lock, ARGV[2], 'PX', ARGV[3]) end
return 1
""",
)

# Makes ARGV[2] the shard's fencing token, and returns the marker.
CLAIM = _script(
    "allow-oom",
    _EVICTIONS,
    f"""
redis.call('HSETNX', marker, 'format', '{FORMAT.decode()}')
local format, last_claimed = unpack(redis.call('HMGET', marker, 'format', 'life'))
if {_IS_READABLE} then
  local claimed = epoch_and_evictions()
  -- The same epoch with another count of evictions: some keys may be gone.
  if last_claimed and last_claimed ~= claimed and string.match(last_claimed, '%S+') == ARGV[1] then
    {_INVALIDATE}
  end
  redis.call('HSET', marker, 'fence', ARGV[2], 'life', claimed, 'format', '{FORMAT.decode()}')
end
return {_MARKER}
""",
)

# Naming a key that does not exist fails while the slot moves, when a scan may have missed some of its keys.
CONFIRM = _script("no-writes", _CHECK_TOKEN, "return redis.call('EXISTS', marker .. ':none')")

# The arguments are the state, its space, its serial, the log's ID, and how long a finished journal stays. Nothing
# notices a lost key in a space that is still being built, so that space is refused if any key has been evicted since
# the claim.
PUT_STATE = _script(
    "allow-oom",
    _CHECK_TOKEN,
    _EVICTIONS,
    _JOURNALS,
    f"""
if live_space ~= ARGV[4] and held[2] ~= epoch_and_evictions() then return redis.error_reply('{FENCED} writer') end
local journal, state = unpack(redis.call('HMGET', marker, 'journal', 'state'))
if live_space ~= ARGV[4] then
  redis.call('HDEL', marker, 'journal')
elseif journal == watermark_of(state) and journal ~= watermark_of(ARGV[3]) then
  redis.call('PEXPIRE', journal_name(live_space, journal), ARGV[7])
end
if redis.call('HGET', marker, 'listed') ~= ARGV[4] then
  redis.call('HSET', marker .. ':' .. ARGV[4] .. ':keys:', '', '')
  redis.call('HSET', marker, 'listed', ARGV[4])
end
if ARGV[6] ~= '' then redis.call('HSET', marker, 'log', ARGV[6]) end
return redis.call('HSET', marker, 'state', ARGV[3], 'space', ARGV[4], 'serial', ARGV[5], 'vouched', held[2])
""",
)

# After the space and the index come pairs of a key and a field. New rows must not start a lost key afresh.
GET = _script(
    "allow-oom",
    _CHECK_TOKEN,
    _LISTS,
    f"""
local start, values = marker .. ':' .. ARGV[3] .. ':' .. ARGV[4] .. ':', {{}}
for at = 5, #ARGV, 2 do
  local value, is_lost
  if ARGV[at + 1] == 'head' then
    value, is_lost = stored_head(ARGV[3], ARGV[4] .. ':' .. ARGV[at])
  else
    value = redis.call('HGET', start .. ARGV[at], ARGV[at + 1])
  end
  if is_lost and live_space == ARGV[3] then
    {_INVALIDATE}
    return redis.error_reply('{FENCED} writer')
  end
  values[#values + 1] = value
end
return values
""",
)

# Goes on from the cursor ARGV[5] through the keys of the space ARGV[3] and the index ARGV[4], by about ARGV[6] entries.
LIST_KEYS = _script(
    "no-writes",
    _CHECK_TOKEN,
    """
local list, keys = marker .. ':' .. ARGV[3] .. ':keys:', {}
local cursor, found = unpack(redis.call('HSCAN', list, ARGV[5], 'MATCH', ARGV[4] .. ':*', 'COUNT', ARGV[6]))
for at = 1, #found, 2 do keys[#keys + 1] = string.sub(found[at], #ARGV[4] + 2) end
return {cursor, keys}
""",
)

# After the space, the index and how long a replaced chunk stays comes the watermark that a sync that changes visible
# rows is to reach, or 0. A shard that has reached it already is only given what it has, and needs no journal.
# For each key: the key, its head or nothing, how many chunks go and come, the IDs that go, each new ID and chunk.
WRITE = _script(
    "",
    _CHECK_TOKEN,
    _JOURNALS,
    _ONLY_TAIL,
    f"""
local space = marker .. ':' .. ARGV[3] .. ':'
local list, journal = space .. 'keys:'
if ARGV[6] ~= '0' and live_space == ARGV[3] then
  local state, newest = unpack(redis.call('HMGET', marker, 'state', 'journal'))
  local watermark = watermark_of(state)
  if tonumber(watermark) < tonumber(ARGV[6]) then
    journal = journal_name(live_space, watermark)
    if newest ~= watermark then
      redis.call('HSET', journal, '', newest or '')
      redis.call('HSET', marker, 'journal', watermark)
    end
  end
end
local at = 7
while at <= #ARGV do
  local entry, head = ARGV[4] .. ':' .. ARGV[at], ARGV[at + 1]
  local name, listed = space .. entry, redis.call('HGET', list, entry)
  local going = at + 4
  local coming = going + tonumber(ARGV[at + 2])
  at = coming + 2 * tonumber(ARGV[going - 1])
  -- First, because a slot that moves refuses a new key, and then this one must be left as it was.
  if live_space == ARGV[3] then
    for number = going, coming - 1 do
      local chunk = redis.call('HGET', name, ARGV[number])
      if chunk and journal then
        redis.call('HSET', journal, ARGV[number], chunk)
      elseif chunk then
        redis.call('SET', space .. 'retired:' .. ARGV[number], chunk, 'PX', ARGV[5])
      end
    end
    local old = journal and (listed == '' and redis.call('HGET', name, 'head') or listed ~= '' and listed)
    if old then redis.call('HSETNX', journal, entry, old) end
  end
  if head == '' or (#head <= {SMALL_HEAD_BYTES} and has_only_tail(head)) then
    if listed == '' then redis.call('UNLINK', name) end
    if head == '' then redis.call('HDEL', list, entry) else redis.call('HSET', list, entry, head) end
  else
    redis.call('HSET', name, 'head', head)
    for number = going, coming - 1 do redis.call('HDEL', name, ARGV[number]) end
    for number = coming, at - 1, 2 do redis.call('HSET', name, ARGV[number], ARGV[number + 1]) end
    if listed ~= '' then redis.call('HSET', list, entry, '') end
  end
end
return 1
""",
)

# Deletes keys by what follows their marker, but never the rows that the shard serves, which may be in a journal.
DELETE = _script(
    "allow-oom",
    _CHECK_TOKEN,
    _JOURNALS,
    """
local open_journal = live_space and journal_name(live_space, watermark_of(redis.call('HGET', marker, 'state')))
for number = 3, #ARGV do
  local name, space, index = marker .. ARGV[number], string.match(ARGV[number], '^:([^:]+):([^:]+):')
  if space ~= live_space or (index == 'retired' and name ~= open_journal) then redis.call('UNLINK', name) end
end
return 1
""",
)

SCRIPTS = (
    SURVEY,
    READ,
    READ_REQUEST,
    READ_CHUNKS,
    INVALIDATE,
    FORGET_STATE,
    LOCK,
    CLAIM,
    CONFIRM,
    PUT_STATE,
    GET,
    LIST_KEYS,
    WRITE,
    DELETE,
)
