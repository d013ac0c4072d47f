-- KEYS: lock, token counter. ARGV: holder id, TTL in ms.
-- Returns a fencing token, or minus the milliseconds until the current holder's key expires.
if not redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then
  if redis.call('GET', KEYS[1]) ~= ARGV[1] then
    local ttl = redis.call('PTTL', KEYS[1])
    return ttl < 0 and -ARGV[2] or -ttl
  end
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
end

-- Returns the previous token. The counter expires 30 days after the clock passes it.
local function store_token(token)
  local expires_at = string.format('%.0f', token / 1e6 + 30 * 86400)
  return redis.call('SET', KEYS[2], string.format('%.0f', token), 'GET', 'EXAT', expires_at)
end

local time = redis.call('TIME')
local token = time[1] * 1e6 + time[2]
local min_token = (store_token(token) or 0) + 1
if token < min_token then
  token = min_token
  store_token(token)
end
return token
