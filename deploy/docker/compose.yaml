# One host's part of a cluster. Where the scheduler is elsewhere: docker compose up -d gpu-workers cpu-workers
name: gpuboost

x-role: &role
  image: gpuboost
  pull_policy: never # The Dockerfile beside this file builds it.
  env_file:
    - path: /etc/gpuboost/cluster.env
      required: false
  # Workers and NCCL choose their ports as they go, so none can be published. Loopback is then the host's.
  network_mode: host
  init: true
  restart: unless-stopped
  stop_grace_period: 30s

services:
  scheduler:
    <<: *role
    command: [scheduler]
    volumes:
      - /etc/gpuboost:/etc/gpuboost:ro
      - /etc/dask:/etc/dask:ro
      - state:/var/lib/gpuboost

  # One container for all of the host's GPUs, so that NCCL can use NVLink and shared memory.
  gpu-workers:
    <<: *role
    command: [gpu-workers]
    volumes: &worker-volumes
      - /etc/gpuboost:/etc/gpuboost:ro
      # Add the folders of data, under the paths that users give: /data:/data:ro
    shm_size: 2gb
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  cpu-workers:
    <<: *role
    command: [cpu-workers]
    volumes: *worker-volumes

volumes:
  state:
