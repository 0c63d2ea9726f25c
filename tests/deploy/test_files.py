"""The quick checks: what the chart renders, and whether the files agree with each other."""

import json
import re
import subprocess
import urllib.request

import pytest
import yaml
from deployment import CHART, DATABASE, DEPLOY, EVERY_OPTION, SHARDS, compose, render, server_pod

from postgres import storage_flag
from support import ROOT, Server, run


def test_each_pod_has_one_gpu_or_on_the_cpu_none():
    (gpu,) = server_pod(render())["containers"]
    (cpu,) = server_pod(render("--set=backend=cpu"))["containers"]
    assert "--backend=cuda" in gpu["args"]
    assert gpu["resources"]["limits"] == {"nvidia.com/gpu": 1, "memory": "16Gi"}
    assert "--backend=cpu" in cpu["args"]
    assert cpu["resources"]["limits"] == {"memory": "16Gi"}
    assert cpu["image"] == gpu["image"] + "-cpu"


def data_flags(words):
    return [word for word in words if word.startswith(("--data_dir", "--in_memory"))]


def entry_point():
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.M)[1])


def test_each_pod_keeps_its_data_on_a_claim_unless_told_not_to():
    servers = render()["StatefulSet", "r-vecreduce"]["spec"]
    (claim,) = servers["volumeClaimTemplates"]
    (container,) = servers["template"]["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert data_flags(container["args"]) == [f"--data_dir={mounts[claim['metadata']['name']]}"]

    servers = render("--set=persistence.enabled=false")["StatefulSet", "r-vecreduce"]["spec"]
    assert "volumeClaimTemplates" not in servers
    assert data_flags(servers["template"]["spec"]["containers"][0]["args"]) == ["--in_memory"]


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "gpu.yaml"]])
def test_the_image_and_compose_keep_data_on_a_volume(files):
    (folder,) = re.findall(r"^VOLUME (.*)", (ROOT / "Dockerfile").read_text(), re.M)
    assert data_flags(entry_point()) == [f"--data_dir={folder}"]
    server = compose(*files)["vecreduce"]
    assert set(data_flags(server["command"])) <= {f"--data_dir={folder}"}
    assert [(m["type"], m["target"]) for m in server["volumes"]] == [("volume", folder)]


@pytest.mark.parametrize("values", ["--set=backend=cuda", EVERY_OPTION])
def test_no_flag_has_an_empty_value(values):
    flags = entry_point() + server_pod(render(values))["containers"][0]["args"]
    assert [flag for flag in flags if flag.endswith("=")] == []


def test_the_server_gets_its_environment():
    assert server_pod(render(EVERY_OPTION))["containers"][0]["env"] == [
        {"name": "CUDA_MODULE_LOADING", "value": "LAZY"},
        {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
    ]


def test_the_example_of_a_preload_volume_can_be_shared_between_nodes():
    (example,) = re.findall(r"\{persistentVolumeClaim.*", (CHART / "values.yaml").read_text())
    option = f"--set-json=preloadVolume={json.dumps(yaml.safe_load(example))}"
    assert server_pod(render(option))["volumes"][-1]["persistentVolumeClaim"]["readOnly"]


def test_kubernetes_waits_longer_than_the_server_takes_to_stop():
    pod = server_pod(render("--set=shutdown.delaySeconds=7,shutdown.graceSeconds=100"))
    assert {"--shutdown_delay=7s", "--shutdown_grace=100s"} <= set(pod["containers"][0]["args"])
    assert pod["terminationGracePeriodSeconds"] == 112


def test_a_pod_with_a_twin_serves_until_clients_can_have_found_that():
    pod = server_pod(render("--set=replicas=2"))
    assert pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "30"]
    assert pod["terminationGracePeriodSeconds"] == 30 + 5 + 25 + 5
    assert "lifecycle" not in server_pod(render())["containers"][0]


def test_a_database_takes_the_place_of_volumes_and_its_url_stays_in_its_secret():
    servers = render(DATABASE, "--set=database.urlKey=uri")["StatefulSet", "r-vecreduce"]["spec"]
    (container,) = servers["template"]["spec"]["containers"]
    assert "volumeClaimTemplates" not in servers
    assert data_flags(container["args"]) == []
    assert "--fromenv=database" in container["args"]
    assert {each["name"]: each["valueFrom"]["secretKeyRef"] for each in container["env"]} == {
        "FLAGS_database": {"name": "postgres", "key": "uri"},
        "PGPASSWORD": {"name": "postgres", "key": "password", "optional": True},
    }


def test_each_shard_is_found_scaled_and_protected_by_itself():
    objects = render(EVERY_OPTION, SHARDS)
    names = [name for kind, name in objects if kind == "StatefulSet"]
    pods = {name: objects["StatefulSet", name]["spec"]["template"] for name in names}

    def chosen_by(selector):
        return [
            n for n, pod in pods.items() if selector.items() <= pod["metadata"]["labels"].items()
        ]

    assert len(names) == 2
    for index, name in enumerate(names):
        flags = pods[name]["spec"]["containers"][0]["args"]
        assert {f"--shard={index}/2", f"--peers={names[0]}:50051,{names[1]}:50051"} <= set(flags)
        assert chosen_by(objects["Service", name]["spec"]["selector"]) == [name]
        for kind in ["StatefulSet", "PodDisruptionBudget"]:
            assert chosen_by(objects[kind, name]["spec"]["selector"]["matchLabels"]) == [name]
        assert objects["HorizontalPodAutoscaler", name]["spec"]["scaleTargetRef"]["name"] == name
    assert chosen_by(objects["Service", "r-vecreduce"]["spec"]["selector"]) == names

    config = objects["ConfigMap", "r-vecreduce-proxy"]["data"]["replicas.cfg"]
    spread, routed = (re.findall(r"(\S+):50051 ssl alpn", s) for s in config.split("\nbackend")[1:])
    assert routed == [f"{name}-{pod}" for name in names for pod in range(3)]
    assert len(spread) == 8
    assert all(("Service", host) in objects for host in spread)
    assert len(set(re.findall(r" id (\d+)", config))) == 6


@pytest.mark.parametrize("more", [[], ["gpu.yaml"], ["second.yaml"]])
def test_every_server_of_compose_uses_its_database(more):
    services = compose("compose.yaml", "postgres.yaml", *more)
    database = services["postgres"]
    servers = [service for name, service in services.items() if name.startswith("vecreduce")]
    assert len(servers) == 1 + ("second.yaml" in more)
    for server in servers:
        assert "--tryfromenv=database" in server["command"]
        assert server["environment"] == {
            "FLAGS_database": "postgresql://{POSTGRES_USER}@postgres/{POSTGRES_USER}".format(
                **database["environment"]
            ),
            "PGPASSWORD": database["environment"]["POSTGRES_PASSWORD"],
        }
        assert server["depends_on"]["postgres"]["condition"] == "service_healthy"
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    assert "ports" not in database


def test_pods_that_the_autoscaler_may_remove_own_no_keys():
    objects = render(EVERY_OPTION)
    assert objects["StatefulSet", "r-vecreduce"]["spec"]["replicas"] == 3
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
        ("persistence.enabled=no", "auto"),
        ("env[0].value=1", "name"),
        ("persistence.size=100GB", "size"),
        ("tls.requireClientCert=true", "tls.secretName"),
        ("alerts.enabled=true", "serviceMonitor.enabled"),
        ("shards=2", "database.secretName"),
        ("shards=0", "shards"),
        ("database.url=postgresql://", "url"),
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
    services = compose("compose.yaml", "postgres.yaml", "second.yaml")
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    files = [ROOT / mount["source"] for mount in mounts if mount["type"] == "bind"]
    assert files
    assert [file for file in files if not file.is_file()] == []


def test_metrics_are_well_formed_and_include_all_that_rules_and_panels_read(tmp_path):
    (tmp_path / "tokens").write_text(f"{'t' * 32} write namespace=acme max_bytes=1GiB\n")
    shard = [storage_flag("postgres", None), "--shard=0/2", "--peers=127.0.0.1:1,127.0.0.1:2"]
    with (
        Server(*shard, f"--token_file={tmp_path}/tokens") as server,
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
