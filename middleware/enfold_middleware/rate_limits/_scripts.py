"""The Lua that a shared limit runs. Each script is atomic, and reads only the server's clock.

KEYS are the buckets (a hash), the slots (leases, scored by expiry), the waiters (a hash with the
first in line of each process) and the model's hold. ARGV[1] is JSON. Every key expires.
"""

_COMMON = """
local buckets, slots, waiters, hold = unpack(KEYS)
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

# Returns what stands in the way, if anything, and for how many microseconds.
TAKE = (
    _COMMON
    + """
local held = redis.call('PTTL', hold)
if held > 0 then return {'hold', held * 1000} end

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
  return {needs, math.ceil(seconds * 1e6)}
end

redis.call('HDEL', waiters, call.waiter)
charge(1, call.tokens)
if call.lease ~= '' then
  redis.call('ZADD', slots, now + call.lease_time, call.lease)
  keep(slots, call.lease_time)
end
return {'', 0}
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

RENEW = (
    _COMMON
    + """
for _, lease in ipairs(call.leases) do
  redis.call('ZADD', slots, 'XX', now + call.lease_time, lease)
end
keep(slots, call.lease_time)
"""
)
