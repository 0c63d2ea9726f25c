# Laid over compose.yaml and postgres.yaml, this adds a replica on the CPU, at 127.0.0.1:50061.
services:
  vecreduce-2:
    extends: {file: compose.yaml, service: vecreduce}
    environment:
      FLAGS_database: postgresql://vecreduce@postgres/vecreduce
      PGPASSWORD: ${POSTGRES_PASSWORD:-vecreduce}
    depends_on:
      postgres: {condition: service_healthy}
    ports: !override ["127.0.0.1:50061:50051"]
    image: vecreduce:0.2.0-cpu-2  # two builds of one tag at once would collide

  prometheus:
    volumes:
      - ../prometheus/second.yaml:/etc/prometheus/targets/second.yaml:ro
