# Two hosts and a launcher, which trains the bundled example over SSH:
#   docker compose -f docker/compose.yaml run --rm launcher
name: hvdlaunch

x-node: &node
  image: hvdlaunch:cpu
  pull_policy: never
  init: true
  volumes: [keys:/keys]

x-host: &host
  <<: *node
  command: [hvdlaunch-node, serve]
  shm_size: 1gb
  depends_on:
    keys: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, ssh-keyscan, -p, "2222", localhost]
    interval: 2s

services:
  keys:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile.cpu}
    command: [hvdlaunch-node, keys]
  a: {<<: *host, hostname: a}
  b: {<<: *host, hostname: b}
  launcher:
    <<: *node
    entrypoint: [hvdlaunch-node, run]
    command: [hvdlaunch, train, --hosts, "a:2,b:2"]
    depends_on:
      a: {condition: service_healthy}
      b: {condition: service_healthy}

volumes:
  keys:
