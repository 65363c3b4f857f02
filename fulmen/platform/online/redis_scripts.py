"""The Lua that runs in Redis. Each script works on one shard at one instant.

KEYS[1] is the shard's marker, and ARGV[1] the server's life. The names of all other keys extend the marker's.
"""

import hashlib
from typing import NamedTuple

from fulmen.platform.online.index import (
    FIRST_TIME,
    HEAD_ENTRY_WORDS,
    ID,
    LAST_TIME,
    LONG_HISTORY_CHUNKS,
    ONLINE_FORMAT,
    TAIL_ID,
)

FORMAT = b"%d" % ONLINE_FORMAT
#: The error of a writer whose claim is gone.
DEPOSED = "DEPOSED"
#: In the answer to a read, it stands for a key that the server has had and lost.
LOST = -1
#: What reading a key counts for against a call's budget of bytes, beside its chunks.
BYTES_OF_A_KEY = 512


class Script(NamedTuple):
    text: bytes
    digest: bytes


def _script(flags: str, *parts: str) -> Script:
    text = "\n".join([f"#!lua flags={flags}" if flags else "#!lua", "local marker = KEYS[1]", *parts]).encode()
    return Script(text, hashlib.sha1(text, usedforsecurity=False).hexdigest().encode())


# ARGV[2] is the writer's token. The life is part of the fence, since a snapshot may bring an old claim back.
_FENCED = f"""
local held = redis.call('HMGET', marker, 'fence', 'life', 'space')
if held[1] ~= ARGV[2] or held[2] ~= ARGV[1] then return redis.error_reply('{DEPOSED} writer') end
local live_space = held[3]
"""

_MARKER = "redis.call('HMGET', marker, 'format', 'state', 'vouched', 'serial', 'log', 'listed')"

# Redis evicts whole keys, and forgets that it has at a restart or a CONFIG RESETSTAT. So each space lists its keys in
# one hash, with an empty field to show that the list itself is not lost. A key that is neither there nor listed has
# never had a row. The marker's 'listed' has the space and the serial of the last state whose writer kept the
# list.
_LISTS = """
local function listed_space() return string.match(redis.call('HGET', marker, 'listed') or '', '%S+') end
local is_list_lost
local function is_lost(space, entry)
  local list = marker .. ':' .. space .. ':keys:'
  if is_list_lost == nil then
    is_list_lost = listed_space() == space and not redis.call('HGET', list, '')
  end
  return is_list_lost or redis.call('HGET', list, entry)
end
"""

# A shard with no state is not served, and the next writer rebuilds the source.
_WRITE_OFF = "redis.call('HDEL', marker, 'state', 'space', 'vouched')"

SURVEY = _script("no-writes", f"return {_MARKER}")

# The marker, then each key's head with the chunks that `heads.choose` will most likely want, after their IDs.
# Lua's numbers are doubles, which round large times, so every comparison errs towards sending a chunk.
# All other clients wait while a script runs. So it stops once it has spent its budget of bytes, and the caller asks
# again for the remaining keys. A key whose chunks exceed the budget by themselves comes without them.
READ = _script(
    "no-writes",
    _LISTS,
    f"""
local index, with_previous = ARGV[2], ARGV[3] == '1'
local since, before, rows_since = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local budget, spent = tonumber(ARGV[7]), 0
local tail_id = struct.pack('<i8', {TAIL_ID})

local function place(entry, word) return 1 + 8 * (1 + {HEAD_ENTRY_WORDS} * entry + word) end
local first_id = place(0, {ID})
local function time(head, entry, word) return (struct.unpack('<i8', head, place(entry, word))) end
local function entries_before(head, count, word, limit)
  local low, high = 0, count
  while low < high do
    local middle = math.floor((low + high) / 2)
    if time(head, middle, word) < limit then low = middle + 1 else high = middle end
  end
  return low
end

local function history(name, head)
  if string.sub(head, first_id, first_id + 7) == tail_id then return head end
  local count = #head >= 8 and struct.unpack('<i8', head)
  if not count or place(count, 0) > #head + 1 then return {{head}} end
  local first
  if with_previous then
    first = math.max(0, entries_before(head, count, {FIRST_TIME}, since) - 1)
  else
    first = entries_before(head, count, {LAST_TIME}, since)
  end
  if rows_since and count - first > {LONG_HISTORY_CHUNKS} then
    first = rows_since < before and entries_before(head, count, {LAST_TIME}, rows_since) or count
  end
  local ids, size = {{}}, 0
  for entry = first, count - 1 do
    if time(head, entry, {FIRST_TIME}) > before then break end
    local at = place(entry, {ID})
    local id = string.sub(head, at, at + 7)
    if id ~= tail_id then
      ids[#ids + 1], size = id, size + redis.call('HSTRLEN', name, id)
      if size > budget then return {{head}} end
    end
  end
  local found = {{head}}
  for number, id in ipairs(ids) do found[2 * number], found[2 * number + 1] = id, redis.call('HGET', name, id) end
  spent = spent + size
  return found
end

local answer, space = {{{_MARKER}}}, redis.call('HGET', marker, 'space')
if space and answer[1][1] == '{FORMAT.decode()}' then
  local start = marker .. ':' .. space .. ':' .. index .. ':'
  for number = 8, #ARGV do
    local name = start .. ARGV[number]
    local head = redis.call('HGET', name, 'head')
    if head then
      answer[number - 6] = history(name, head)
    else
      answer[number - 6] = is_lost(space, index .. ':' .. ARGV[number]) and {LOST}
    end
    spent = spent + {BYTES_OF_A_KEY} + (head and #head or 0)
    if spent >= budget then break end
  end
end
return answer
""",
)

# It too stops once it has spent its budget of bytes, ARGV[5].
READ_CHUNKS = _script(
    "no-writes",
    """
local space = marker .. ':' .. ARGV[2] .. ':'
local name, chunks = space .. ARGV[3] .. ':' .. ARGV[4], {}
local left = tonumber(ARGV[5])
for number = 6, #ARGV do
  local id = ARGV[number]
  local chunk = redis.call('HGET', name, id) or redis.call('GET', space .. 'retired:' .. id)
  chunks[number - 5], left = chunk, left - (chunk and #chunk or 0)
  if left <= 0 then break end
end
return chunks
""",
)

# For a reader that has found a key of the space ARGV[2] to be lost.
WRITE_OFF = _script("allow-oom", f"if redis.call('HGET', marker, 'space') == ARGV[2] then {_WRITE_OFF} end")

# Takes or renews the lock for ARGV[3] milliseconds, or gives it up with 0.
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

CLAIM = _script(
    "allow-oom",
    f"""
redis.call('HSETNX', marker, 'format', '{FORMAT.decode()}')
local format, life = unpack(redis.call('HMGET', marker, 'format', 'life'))
if format == '{FORMAT.decode()}' then
  -- The same run with another count of evictions: nothing says which keys are gone.
  if life and life ~= ARGV[1] and string.match(life, '%S+') == string.match(ARGV[1], '%S+') then
    {_WRITE_OFF}
  end
  redis.call('HSET', marker, 'fence', ARGV[2], 'life', ARGV[1])
end
return {_MARKER}
""",
)

# Naming a key that does not exist fails while the slot moves, when a scan may have missed some of its keys.
CONFIRM = _script("no-writes", _FENCED, "return redis.call('EXISTS', marker .. ':none')")

PUT_STATE = _script(
    "allow-oom",
    _FENCED,
    _LISTS,
    """
if listed_space() ~= ARGV[4] then redis.call('HSET', marker .. ':' .. ARGV[4] .. ':keys:', '', '') end
redis.call('HSET', marker, 'listed', ARGV[4] .. ' ' .. ARGV[5])
if ARGV[6] ~= '' then redis.call('HSET', marker, 'log', ARGV[6]) end
return redis.call('HSET', marker, 'state', ARGV[3], 'space', ARGV[4], 'serial', ARGV[5], 'vouched', ARGV[1])
""",
)

# After the space and the index come pairs of a key and a field. New rows must not start a lost key afresh.
GET = _script(
    "allow-oom",
    _FENCED,
    _LISTS,
    f"""
local start, values = marker .. ':' .. ARGV[3] .. ':' .. ARGV[4] .. ':', {{}}
for at = 5, #ARGV, 2 do
  local value = redis.call('HGET', start .. ARGV[at], ARGV[at + 1])
  local lacks_head = not value and ARGV[at + 1] == 'head'
  if lacks_head and live_space == ARGV[3] and is_lost(live_space, ARGV[4] .. ':' .. ARGV[at]) then
    {_WRITE_OFF}
    return redis.error_reply('{DEPOSED} writer')
  end
  values[#values + 1] = value
end
return values
""",
)

# For each key: the key, its head or nothing, how many chunks go and come, the IDs that go, each new ID and chunk.
WRITE = _script(
    "",
    _FENCED,
    """
local space = marker .. ':' .. ARGV[3] .. ':'
local at = 6
while at <= #ARGV do
  local entry, head = ARGV[4] .. ':' .. ARGV[at], ARGV[at + 1]
  local name = space .. entry
  local going = at + 4
  local coming = going + tonumber(ARGV[at + 2])
  at = coming + 2 * tonumber(ARGV[going - 1])
  -- First, because a slot that moves refuses a new key, and then this one must be left as it was.
  if live_space == ARGV[3] then
    for number = going, coming - 1 do
      local chunk = redis.call('HGET', name, ARGV[number])
      if chunk then redis.call('SET', space .. 'retired:' .. ARGV[number], chunk, 'PX', ARGV[5]) end
    end
  end
  if head == '' then
    redis.call('HDEL', space .. 'keys:', entry)
    redis.call('UNLINK', name)
  else
    local is_new = redis.call('HSET', name, 'head', head) == 1
    for number = going, coming - 1 do redis.call('HDEL', name, ARGV[number]) end
    for number = coming, at - 1, 2 do redis.call('HSET', name, ARGV[number], ARGV[number + 1]) end
    if is_new then redis.call('HSET', space .. 'keys:', entry, '') end
  end
end
return 1
""",
)

# Whatever the writer believes, the rows that this shard serves stay.
DELETE = _script(
    "allow-oom",
    _FENCED,
    """
for number = 3, #ARGV do
  local space, index = string.match(ARGV[number], '^:([^:]+):([^:]+):')
  if space ~= live_space or index == 'retired' then redis.call('UNLINK', marker .. ARGV[number]) end
end
return 1
""",
)

SCRIPTS = (SURVEY, READ, READ_CHUNKS, WRITE_OFF, LOCK, CLAIM, CONFIRM, PUT_STATE, GET, WRITE, DELETE)
