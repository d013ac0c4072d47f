-- KEYS: lock. ARGV: holder id. Waiters subscribe to the channel with the key's name.
if redis.call('GET', KEYS[1]) == ARGV[1] then
  redis.call('DEL', KEYS[1])
  redis.call('PUBLISH', KEYS[1], '')
end
