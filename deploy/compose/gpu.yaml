# Laid over compose.yaml, this gives the server one GPU. It needs the NVIDIA Container Toolkit.
services:
  vecreduce:
    image: vecreduce:0.2.0
    build:
      args:
        CUDA: "ON"
        CUDA_ARCHITECTURES:  # from the environment, if it is set there
    command: [--backend=cuda, --data_dir=/var/lib/vecreduce, --tryfromenv=database]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
