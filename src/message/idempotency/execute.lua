-- Executes a batch of calls, each unless its record exists.
-- KEYS: the record of each call.
-- ARGV, for each call: record header, deadline in Unix ms or '', 'PX' or 'PXAT', its value, 'MULTI'
--   or '', the number of further arguments, and then for each command its RESP version, its
--   argument count and its arguments.
-- Returns each call's record. If nothing executes: 0 after the deadline, 1 for too many arguments,
-- or an error.
local redis, ARGV = redis, ARGV
local HEADER, DEADLINE, EXPIRY_OPTION, EXPIRY, MODE, LENGTH, COMMANDS = 0, 1, 2, 3, 4, 5, 6
local MAX_UNPACK_COUNT = 7000
local version, now, has_written, records = '2', nil, false, {}

-- Calls `callee` with ARGV[first..last] and `...`. `unpack` fails at 8,000 values; varargs do not.
local function apply(callee, first, last, ...)
  if last - first < MAX_UNPACK_COUNT and not ... then
    return callee(unpack(ARGV, first, last))
  elseif last - first >= CHUNK_SIZE then
    return apply(callee, first, last - CHUNK_SIZE, CHUNK_ARGUMENTS, ...)
  elseif last >= first then
    return apply(callee, first, last - 1, ARGV[last], ...)
  end
  return callee(...)
end

-- Returns the text of an error reply, without the source position that Redis 6.2 prepends.
local function get_error(reply)
  local text = type(reply) == 'table' and reply.err
  return text and (text:gsub('^@user_script: %d+: %-', ''):gsub('^@user_script: %d+:', 'ERR'))
end

local function is_late(deadline)
  if not now then
    local time = redis.call('TIME')
    now = time[1] * 1000 + time[2] / 1000
  end
  return now > tonumber(deadline)
end

-- Before Redis 7.0, the arguments of `redis.call` stay on the Lua stack, and 8,000 crash the
-- server.
local function exceeds_stack(index, stop)
  while index < stop and not redis.REDIS_VERSION_NUM do
    if tonumber(ARGV[index + 1]) > MAX_UNPACK_COUNT then
      return true
    end
    index = index + 2 + ARGV[index + 1]
  end
end

-- `MULTI` discards all commands if one is unknown, has the wrong arity or is denied.
local function find_abort_error(index, stop)
  local infos = {}
  while index < stop do
    local count, name = tonumber(ARGV[index + 1]), ARGV[index + 2]
    infos[name] = infos[name] or redis.pcall('COMMAND', 'INFO', name)
    if infos[name].err then
      return {err = get_error(infos[name])}
    end
    local arity = infos[name][1] and infos[name][1][2]
    local is_valid = arity and (count == arity or arity < 0 and count >= -arity)
    if is_valid and redis.acl_check_cmd then
      is_valid = select(2, pcall(apply, redis.acl_check_cmd, index + 2, index + 1 + count)) == true
    end
    if not is_valid then
      return {err = 'EXECABORT Transaction discarded because of previous errors.'}
    end
    index = index + 2 + count
  end
end

-- OOM, READONLY and NOREPLICAS reject only a script's first write, so that must be a record.
local function find_write_error(key, base)
  local reply = redis.pcall('SET', key, ARGV[base + HEADER],
    ARGV[base + EXPIRY_OPTION], ARGV[base + EXPIRY])
  has_written = not reply.err
  return reply.err and {err = get_error(reply)}
end

-- Returns the record, or an error if an ACL denies the first command.
local function run_commands(base, stop)
  local index, parts = base + COMMANDS, {ARGV[base + HEADER]}
  while index < stop do
    if ARGV[index] ~= version then
      version = ARGV[index]
      redis.setresp(tonumber(version))
    end
    local last = index + 1 + ARGV[index + 1]
    local reply = apply(redis.pcall, index + 2, last)
    local text = get_error(reply)
    if text then
      local is_denied = text:find('^ERR The user executing the script') or
        text:find('^ERR ACL failure') or text:find('^NOPERM')
      reply = {err = text}
      if is_denied and #parts == 1 then
        return reply
      end
    end
    parts[#parts + 1] = cmsgpack.pack(reply)
    index = last + 1
  end
  return table.concat(parts)
end

local function execute_call(key, base, stop)
  local result = ARGV[base + DEADLINE] ~= '' and is_late(ARGV[base + DEADLINE]) and 0
    or stop - base > MAX_UNPACK_COUNT and exceeds_stack(base + COMMANDS, stop) and 1
    or ARGV[base + MODE] == 'MULTI' and find_abort_error(base + COMMANDS, stop)
    or records[key]
    or not has_written and find_write_error(key, base)
  if result then
    return result
  end
  local is_complete, record = pcall(run_commands, base, stop)
  if not is_complete then
    -- A header without replies prevents a repeat, and the other calls continue.
    record = ARGV[base + HEADER]
  elseif type(record) == 'table' then
    redis.call('DEL', key)
    return record
  end
  redis.call('SET', key, record, ARGV[base + EXPIRY_OPTION], ARGV[base + EXPIRY])
  records[key] = record
  return record
end

local stored = redis.pcall('MGET', unpack(KEYS))
if stored.err then
  return {err = get_error(stored)}
end
for index, key in ipairs(KEYS) do
  records[key] = stored[index] or nil
end

local base, results = 1, {}
for index, key in ipairs(KEYS) do
  local stop = base + COMMANDS + ARGV[base + LENGTH]
  results[index], base = execute_call(key, base, stop), stop
end
return results
