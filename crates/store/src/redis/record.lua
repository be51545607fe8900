-- Reads, claims or replaces one record. Its layout is described in value.rs.
local key, token, most_left, body, life = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local held = redis.call('GET', key)
local claims = token == ''
if not held then
  if claims then redis.call('SET', key, body .. struct.pack('>d', life), 'PX', life) end
  return false
end
local left = redis.call('PTTL', key)
if claims or not token then return {held, left} end

if string.sub(held, 3, 10) ~= token or left > tonumber(most_left) then return false end
if body then
  local age = struct.unpack('>d', held, #held - 7) - left
  redis.call('SET', key, body .. struct.pack('>d', age + life), 'PX', life)
else
  redis.call('DEL', key)
end
return true
