# A master, two replicas and three sentinels for development, with no password:
#
#   redis+sentinel://127.0.0.1:26379,127.0.0.1:26380,127.0.0.1:26381/mymaster
#
# Sentinel hands every client the same addresses, so they must be right both in the containers and
# on the host. All servers therefore share one network namespace, in which they are
# 127.0.0.1:PORT, and each port is published under its own number. To run an app in a container,
# give it `network_mode: service:network` too.
#
# Data and roles are kept in volumes. `docker compose down --volumes` resets them.

x-server: &server
  image: redis:8-alpine
  network_mode: service:network
  user: redis

x-node: &node
  <<: *server
  # Sentinel records the node's role in this file, so it is written on the first start only.
  # Replicas copy whatever a restarted master loads, so every write is on disk before its reply.
  entrypoint:
    - sh
    - -c
    - |
      [ -e redis.conf ] || cat > redis.conf <<END
      appendonly yes
      appendfsync always
      repl-diskless-sync-delay 0
      $${REPLICAOF:+replicaof $$REPLICAOF}
      END
      exec "$$@"
    - entrypoint

x-sentinel: &sentinel
  <<: *server
  # Sentinel keeps its state in this file, so it is written on the first start only.
  entrypoint:
    - sh
    - -c
    - |
      [ -e sentinel.conf ] || cat > sentinel.conf <<END
      sentinel monitor mymaster 127.0.0.1 6379 2
      sentinel known-replica mymaster 127.0.0.1 6380
      sentinel known-replica mymaster 127.0.0.1 6381
      sentinel down-after-milliseconds mymaster 2000
      sentinel failover-timeout mymaster 10000
      END
      exec "$$@"
    - entrypoint

services:
  # Owns the namespace, so that any server can be stopped without the others losing their network.
  network:
    image: redis:8-alpine
    entrypoint: tail -f /dev/null
    init: true
    ports:
      - 127.0.0.1:6379:6379
      - 127.0.0.1:6380:6380
      - 127.0.0.1:6381:6381
      - 127.0.0.1:26379:26379
      - 127.0.0.1:26380:26380
      - 127.0.0.1:26381:26381

  redis-1:
    <<: *node
    command: redis-server redis.conf --port 6379 --protected-mode no
    volumes: [redis-1:/data]
  redis-2:
    <<: *node
    command: redis-server redis.conf --port 6380 --protected-mode no
    environment:
      REPLICAOF: 127.0.0.1 6379
    volumes: [redis-2:/data]
  redis-3:
    <<: *node
    command: redis-server redis.conf --port 6381 --protected-mode no
    environment:
      REPLICAOF: 127.0.0.1 6379
    volumes: [redis-3:/data]

  sentinel-1:
    <<: *sentinel
    command: redis-server sentinel.conf --sentinel --port 26379 --protected-mode no
    volumes: [sentinel-1:/data]
  sentinel-2:
    <<: *sentinel
    command: redis-server sentinel.conf --sentinel --port 26380 --protected-mode no
    volumes: [sentinel-2:/data]
  sentinel-3:
    <<: *sentinel
    command: redis-server sentinel.conf --sentinel --port 26381 --protected-mode no
    volumes: [sentinel-3:/data]

volumes:
  redis-1:
  redis-2:
  redis-3:
  sentinel-1:
  sentinel-2:
  sentinel-3:
