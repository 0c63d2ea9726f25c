#!/usr/bin/env bash
# The quick checks of deploy/, of cmake/ and of the GitHub workflows. ./run lint calls this.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"
cd "$root"

need_linters
build vecreduce-server
use_built_server

helm lint --quiet --strict deploy/helm/vecreduce
helm lint --quiet --strict deploy/helm/vecreduce -f tests/deploy/every-option.yaml
helm lint --quiet --strict deploy/helm/vecreduce -f tests/deploy/every-option.yaml \
  --set shards=2,database.secretName=postgres
promtool check config deploy/prometheus/prometheus.yaml
promtool test rules tests/deploy/alerts_test.yaml
docker-compose -f deploy/compose/compose.yaml config -q
docker-compose -f deploy/compose/compose.yaml -f deploy/compose/gpu.yaml config -q
docker-compose -f deploy/compose/compose.yaml -f deploy/compose/postgres.yaml \
  -f deploy/compose/second.yaml config -q
haproxy -c -f deploy/haproxy/policy.cfg -f deploy/haproxy/replicas.cfg
actionlint
pytest -q tests/deploy/test_files.py tests/deploy/test_configure.py
