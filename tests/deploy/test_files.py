"""The quick checks: what the chart renders, and whether the files agree with each other."""

import json
import re
import subprocess
import urllib.request

import pytest
import yaml
from deployment import CHART, DEPLOY, EVERY_OPTION, render, server_pod

from support import ROOT, Server, run


def test_each_pod_has_one_gpu_or_on_the_cpu_none():
    (gpu,) = server_pod(render())["containers"]
    (cpu,) = server_pod(render("--set=backend=cpu"))["containers"]
    assert "--backend=cuda" in gpu["args"]
    assert gpu["resources"]["limits"] == {"nvidia.com/gpu": 1, "memory": "16Gi"}
    assert "--backend=cpu" in cpu["args"]
    assert cpu["resources"]["limits"] == {"memory": "16Gi"}
    assert cpu["image"] == gpu["image"] + "-cpu"


def test_kubernetes_waits_longer_than_the_server_takes_to_stop():
    pod = server_pod(render("--set=shutdown.delaySeconds=7,shutdown.graceSeconds=100"))
    assert {"--shutdown_delay=7s", "--shutdown_grace=100s"} <= set(pod["containers"][0]["args"])
    assert pod["terminationGracePeriodSeconds"] == 112


def test_pods_that_the_autoscaler_may_remove_own_no_keys():
    objects = render(EVERY_OPTION)
    assert "replicas" not in objects["StatefulSet", "r-vecreduce"]["spec"]
    config = objects["ConfigMap", "r-vecreduce-proxy"]["data"]["replicas.cfg"]
    spread, routed = (re.findall(r"(\S+):50051 ssl alpn", s) for s in config.split("\nbackend")[1:])
    assert routed == [f"r-vecreduce-{pod}" for pod in range(3)]
    assert spread == [*routed, "r-vecreduce-3"]
    assert all(("Service", host) in objects for host in spread)


def test_a_release_alerts_on_its_own_pods(tmp_path):
    rules = render(EVERY_OPTION)["PrometheusRule", "r-vecreduce"]["spec"]
    for rule in rules["groups"][0]["rules"]:
        assert rule["expr"].count('service="r-vecreduce"') == rule["expr"].count("{") > 0
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("replica=2", "replica"),
        ("tls.secret=mine", "secret"),
        ("backend=gpu", "cuda"),
        ("persistence.size=100GB", "size"),
        ("tls.requireClientCert=true", "tls.secretName"),
        ("alerts.enabled=true", "serviceMonitor.enabled"),
        ("autoscaling.enabled=true,replicas=9", "maxReplicas"),
    ],
)
def test_wrong_values_are_refused(values, named):
    command = ["helm", "template", CHART, f"--set={values}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert named in done.stderr


def test_images_are_tagged_with_the_project_version():
    (version,) = re.findall(r"vecreduce VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for file, tag in [("compose.yaml", f"{version}-cpu"), ("gpu.yaml", version)]:
        services = yaml.safe_load((DEPLOY / "compose" / file).read_text())["services"]
        assert services["vecreduce"]["image"] == f"vecreduce:{tag}"


def test_compose_mounts_files_that_exist():
    config = run("docker-compose", "-f", DEPLOY / "compose/compose.yaml", "config", "--format=json")
    mounts = [m for s in json.loads(config)["services"].values() for m in s["volumes"]]
    files = [ROOT / mount["source"] for mount in mounts if mount["type"] == "bind"]
    assert files
    assert [file for file in files if not file.is_file()] == []


def test_metrics_are_well_formed_and_include_all_that_rules_and_panels_read():
    with (
        Server() as server,
        urllib.request.urlopen(f"http://{server.metrics_address}/metrics") as r,
    ):
        page = r.read().decode()
    run("promtool", "check", "metrics", input=page)
    served = set(re.findall(r"^\w+", page, re.M))
    for file in [
        "prometheus/alerts.yaml",
        "prometheus/adapter-values.yaml",
        "grafana/dashboard.json",
    ]:
        read = set(re.findall(r"(\w+_\w+)\{", (DEPLOY / file).read_text()))
        assert read
        assert read <= served
