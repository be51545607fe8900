-- Reads or writes one record. Its layout is described in value.rs.
local key, action, body, ttl, token = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local held = redis.call('GET', key)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local created = now

if token then
  if not held or string.sub(held, 3, 10) ~= token then return 0 end
  local expires
  created, expires = struct.unpack('>dd', held, #held - 15)
  if action == 'swap-lapsed' and expires > now then return 0 end
elseif held or action == 'get' then
  return held and held .. struct.pack('>d', now)
end

local running = string.byte(body, 2) == 0
if running then
  redis.call('SET', key, body .. struct.pack('>dd', created, now + ttl))
elseif ttl ~= '0' then
  redis.call('SET', key, body .. struct.pack('>dd', created, now + ttl), 'PX', ttl)
else
  redis.call('DEL', key)
end
return token and 1
