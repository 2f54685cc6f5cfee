# Two nodes with a GPU each, and TensorBoard at http://127.0.0.1:6006:
#   TRAIN_FLAGS="--method sherl --tasks cola" docker compose -f docker/compose.yaml up --build

x-node: &node
  build: &build
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  shm_size: 1gb
  stop_grace_period: 2m  # to finish a step and save

services:
  node0:
    <<: *node
    hostname: node0
    command: --ranks 1 --nodes 2 --node 0 --master node0 -- ${TRAIN_FLAGS:---tasks sample}
    volumes:
      - runs:/home/trainer/runs
      - cache0:/home/trainer/.cache
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  node1:
    <<: *node
    hostname: node1
    command: --ranks 1 --nodes 2 --node 1 --master node0 -- ${TRAIN_FLAGS:---tasks sample}
    volumes:
      - cache1:/home/trainer/.cache
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["1"], capabilities: [gpu]}

  tensorboard:
    build: *build
    init: true
    entrypoint: tensorboard --logdir runs --bind_all --port 6006
    ports:
      - 127.0.0.1:6006:6006
    volumes:
      - runs:/home/trainer/runs:ro

volumes:
  runs:
  cache0:
  cache1:
