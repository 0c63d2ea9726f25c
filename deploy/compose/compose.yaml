# The server on the CPU, with Prometheus and Grafana. gpu.yaml moves it to a GPU, and
# postgres.yaml moves its data to PostgreSQL.
# Nothing here asks for a password, so every port is published on loopback only.
name: vecreduce

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  vecreduce:
    <<: *service
    image: vecreduce:0.2.0-cpu
    pull_policy: build
    build:
      context: ../..
      args: {CUDA: "OFF"}
    command: [--backend=cpu, --data_dir=/var/lib/vecreduce, --tryfromenv=database]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9464:9464"]
    read_only: true
    tmpfs: [/tmp]
    volumes: ["tensors:/var/lib/vecreduce"]
    stop_grace_period: 30s

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/vecreduce/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.1.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/vecreduce.json
    volumes:
      - ../grafana/datasource.yaml:/etc/grafana/provisioning/datasources/vecreduce.yaml:ro
      - ../grafana/provider.yaml:/etc/grafana/provisioning/dashboards/vecreduce.yaml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/vecreduce.json:ro

volumes:
  tensors:
  metrics:
