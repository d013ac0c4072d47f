-- KEYS: lock. ARGV: holder id, TTL in ms. Returns 1 if the holder still has the lock, else 0.
if redis.call('GET', KEYS[1]) ~= ARGV[1] then
  return 0
end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
