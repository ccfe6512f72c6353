# A Ray head and a worker, on CPUs. docs/scaling.md has the commands.
name: nibble

x-node: &node
  image: nibble:cpu
  init: true
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?export RAY_AUTH_TOKEN with a secret, such as what openssl rand -hex 32 prints}
    WANDB_API_KEY:
    HF_TOKEN:
    XDG_CACHE_HOME: /data/cache # So that a base is converted once, and not once a node.
  shm_size: 4gb # It holds Ray's object store. Docker's default is 64 MB.
  volumes:
    - data:/data

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
    # The dashboard must listen beyond the container's own loopback for its port to be published.
    command: ray start --head --block --port=6379 --dashboard-host=0.0.0.0 --object-store-memory=3000000000
    ports:
      - 127.0.0.1:8265:8265
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8265/api/gcs_healthz"]
      interval: 5s
      start_period: 120s
  worker:
    <<: *node
    pull_policy: never # The head builds the image.
    command: ray start --block --address=head:6379 --object-store-memory=3000000000
    depends_on:
      head:
        condition: service_healthy

volumes:
  data:
