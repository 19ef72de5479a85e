"""The Lua that a shared limit runs. Each script is atomic, and reads only the server's clock.

KEYS are the buckets (a hash), the slots (leases, scored by expiry), the waiters (a hash with the
first in line of each process), the model's hold and the members (processes, scored by expiry),
unless a script says otherwise. ARGV[1] is JSON. Every key expires.
"""

_COMMON = """
local buckets, slots, waiters, hold, members = unpack(KEYS, 1, 5)
local call = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local function level(name, rate, size)
  local saved = redis.call('HMGET', buckets, name, name .. '_at')
  if not saved[1] then return size end
  return math.min(size, saved[1] + math.max(0, now - saved[2]) * rate)
end

local function keep(key, seconds)
  local milliseconds = math.ceil(seconds * 1000)
  if redis.call('PTTL', key) < milliseconds then redis.call('PEXPIRE', key, milliseconds) end
end

-- Counts this process in, and answers with the number of processes and the time in milliseconds.
local function answer(key, ...)
  redis.call('ZADD', key, now + call.lease_time, call.member)
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
  keep(key, call.lease_time)
  return {redis.call('ZCARD', key), math.floor(now * 1000), ...}
end

local function add(name, rate, size, amount)
  if rate == 0 or amount == 0 then return end
  local left = math.min(size, level(name, rate, size) + amount)
  redis.call('HSET', buckets, name, left, name .. '_at', string.format('%.6f', now))
  keep(buckets, (size - left) / rate + 1)
end

local function charge(requests, tokens)
  add('requests', call.request_rate, call.burst, -requests)
  add('tokens', call.token_rate, call.token_burst, -tokens)
end
"""

# Also returns what stands in the way, if anything, and for how many microseconds.
TAKE = (
    _COMMON
    + """
-- A server that was frozen runs this on waking, for a caller that has given up and gone on.
if call.deadline > 0 and now > call.deadline then return answer(members, 'late', 0) end

local held = redis.call('PTTL', hold)
if held > 0 then return answer(members, 'hold', held * 1000) end

-- Leave enough for the processes that asked earlier, so that none of them starves.
local mine = redis.call('HGET', waiters, call.waiter)
mine = mine and cjson.decode(mine)
local since = mine and mine.expires > now and mine.since or now
local requests, tokens, leases = 1, call.tokens, 1
local entries = redis.call('HGETALL', waiters)
for i = 1, #entries, 2 do
  local other = cjson.decode(entries[i + 1])
  if other.expires <= now then
    redis.call('HDEL', waiters, entries[i])
  elseif entries[i] ~= call.waiter and other.since < since then
    if other.lease then leases = leases + 1 end
    if other.needs == 'rate' then requests, tokens = requests + 1, tokens + other.tokens end
  end
end

local function wait(name, rate, size, amount)
  return rate > 0 and (amount - level(name, rate, size)) / rate or 0
end
local seconds = math.max(
  wait('requests', call.request_rate, call.burst, requests),
  wait('tokens', call.token_rate, call.token_burst, tokens))
local needs = seconds > 0 and 'rate'
if call.lease ~= '' then
  redis.call('ZREMRANGEBYSCORE', slots, '-inf', now)
  if redis.call('ZCARD', slots) + leases > call.max_concurrent then needs = 'slot' end
end
if needs then
  redis.call('HSET', waiters, call.waiter, cjson.encode({
    since = since, expires = now + call.patience, needs = needs, tokens = call.tokens,
    lease = call.lease ~= ''}))
  keep(waiters, call.patience)
  return answer(members, needs, math.ceil(seconds * 1e6))
end

redis.call('HDEL', waiters, call.waiter)
charge(1, call.tokens)
if call.lease ~= '' then
  redis.call('ZADD', slots, now + call.lease_time, call.lease)
  keep(slots, call.lease_time)
end
return answer(members, '', 0)
"""
)

SETTLE = (
    _COMMON
    + """
charge(call.requests, call.tokens)
if call.lease ~= '' then redis.call('ZREM', slots, call.lease) end
if call.hold > 0 then
  redis.call('SET', hold, 1, 'KEEPTTL')
  keep(hold, call.hold)
end
"""
)

# KEYS are the members alone.
HEARTBEAT = _COMMON + "return answer(KEYS[1])"

# KEYS are the slots of each lease. The first `call.live` leases are in use, and the rest are over.
RENEW = (
    _COMMON
    + """
for i, lease in ipairs(call.leases) do
  if i <= call.live then
    redis.call('ZADD', KEYS[i], now + call.lease_time, lease)
    keep(KEYS[i], call.lease_time)
  else
    redis.call('ZREM', KEYS[i], lease)
  end
end
"""
)
