"""A real Prometheus, with the shipped configuration, scrapes a server under load."""

import json
import math
import re
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import pytest
import yaml
from deployment import DEPLOY, daemon, free_port

import vecreduce
from support import SERVER, Server, run, wait_until

DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())


def fetch(url):
    with urllib.request.urlopen(url) as page:
        return page.read().decode()


class Prometheus:
    def __init__(self, port, server):
        self.url = f"http://127.0.0.1:{port}"
        self.server = server

    def ask(self, path, **parameters):
        query = urllib.parse.urlencode(parameters)
        return json.loads(fetch(f"{self.url}/api/v1/{path}?{query}"))["data"]

    def values(self, query):
        query = re.sub(r"\$(namespace|instance)", ".*", query).replace("$__rate_interval", "1m")
        return [float(series["value"][1]) for series in self.ask("query", query=query)["result"]]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    flags = [f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"]

    with Server("--max_queue_bytes=8MiB") as server:
        target = {"targets": [server.metrics_address], "labels": {"namespace": "ns", "pod": "p-0"}}
        config["scrape_configs"][0]["static_configs"] = [target]
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        with daemon(port, "prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"):
            started = Prometheus(port, server)
            wait_until(lambda: is_scraping(started))
            put_under_load(server)
            scrapes = started.values("count_over_time(up[10m])")[0]
            wait_until(lambda: started.values("count_over_time(up[10m])")[0] > scrapes + 2)
            yield started


def is_scraping(prometheus):
    try:
        return prometheus.values("up") == [1]
    except urllib.error.HTTPError:  # it is not ready
        return False


def put_under_load(server):
    """Searches, a mistake, and then more than the queue holds."""
    load = [SERVER.with_name("vecreduce-load"), f"--server={server.address}", "--duration=3s"]
    run(*load, "--op=similarity", "--corpus_rows=1000", "--in_flight=8")
    with vecreduce.Client(server.address) as client, pytest.raises(vecreduce.NotFoundError):
        client.get("absent")
    overload = subprocess.run([*load, "--op=cluster", "--rows=500", "--dim=8", "--in_flight=64"])
    assert overload.returncode == 2


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_every_query_of_the_dashboard_has_data(prometheus, panel):
    for target in panel["targets"]:
        values = prometheus.values(target["expr"])
        assert values
        assert all(map(math.isfinite, values))


def test_the_dashboards_variables_have_values(prometheus):
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert prometheus.values(f"count({series}) by ({label}) unless on ({label}) vector(1)")


def test_the_overload_raises_the_shedding_alert(prometheus):
    (group,) = prometheus.ask("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    raised = {rule["name"] for rule in group["rules"] if rule["alerts"]}
    assert "VecreduceShedding" in raised
    assert not raised & {"VecreduceErrors", "VecreduceRestarting", "VecreduceOutOfMemory"}


def test_the_autoscalers_metric_has_a_value(prometheus):
    values = yaml.safe_load((DEPLOY / "prometheus/adapter-values.yaml").read_text())
    (rule,) = values["rules"]["custom"]
    assert prometheus.values(rule["seriesQuery"])
    query = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    (seconds,) = prometheus.values(query.replace("<<.LabelMatchers>>", 'pod="p-0"'))
    assert 0 < seconds < 60
    assert prometheus.values(query.replace("<<.LabelMatchers>>", 'operation="ArgMax"')) == [0]


def test_metrics_are_well_formed_after_load(prometheus):
    run(
        "promtool",
        "check",
        "metrics",
        input=fetch(f"http://{prometheus.server.metrics_address}/metrics"),
    )
