-- KEYS: state. ARGV: limit, period, and period / limit as quotient and remainder, in one string.
-- Numbers are packed as doubles, because parsing and formatting text takes a fifth of the time.
-- A time is whole microseconds plus a fraction in units of 1 / limit, so no step rounds.
-- Returns the backlog with this request: how far its theoretical arrival time is ahead of now.
local limit, period, backlog, fraction = struct.unpack('>dddd', ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local state = redis.call('GET', KEYS[1])
if state then
  local arrival, arrival_fraction = struct.unpack('>dd', state)
  if arrival >= now then
    backlog, fraction = backlog + (arrival - now), fraction + arrival_fraction
    if fraction >= limit then
      backlog, fraction = backlog + 1, fraction - limit
    end
  end
end
if backlog < period or (backlog == period and fraction == 0) then
  local arrival = now + backlog
  local expires_at = string.format('%.0f', (arrival - arrival % 1000) / 1000 + 1)
  redis.call('SET', KEYS[1], struct.pack('>dd', arrival, fraction), 'PXAT', expires_at)
end
return struct.pack('>dd', backlog, fraction)
