"""Upgrades on a real API server, from this chart and from version 0.1.0 of it.

The tests do what the autoscaler would, and look at the StatefulSet: it alone decides which pods and
volumes there are.
"""

import json
import secrets
import subprocess

import pytest
from deployment import CHART, DATABASE, SHARDS

from support import ROOT, run

COMMIT_OF_0_1_0 = "4d6639699992e8923227013e16f85a77654e6c01"
DATA_DIR = "--data_dir=/var/lib/vecreduce"


class Release:
    def __init__(self, cluster, server_side):
        self.name = f"vecreduce-{secrets.token_hex(4)}"
        self.where = [cluster, "--namespace=ns"]
        self.server_side = server_side

    def upgrade_command(self, *options, chart=CHART):
        how = f"--server-side={str(self.server_side).lower()}"
        return ["helm", *self.where, "upgrade", "--install", how, self.name, chart, *options]

    def upgrade(self, *options, chart=CHART):
        return run(*self.upgrade_command(*options, chart=chart))

    def apply(self, *options, chart=CHART):
        """As GitOps tools do, with no look at the cluster. Returns the server's objections."""
        text = run("helm", "template", "--namespace=ns", self.name, chart, *options)
        how = f"--server-side={self.server_side}"
        command = ["kubectl", *self.where, "apply", how, "--filename=-"]
        return subprocess.run(command, input=text, capture_output=True, text=True).stderr

    def kubectl(self, verb, *options, shard=""):
        return run("kubectl", *self.where, verb, f"statefulset/{self.name}{shard}", *options)

    def autoscale(self, pods, shard=""):
        patch = f"--patch={json.dumps({'spec': {'replicas': pods}})}"
        self.kubectl(
            "patch", "--subresource=scale", "--field-manager=autoscaler", patch, shard=shard
        )

    def servers(self):
        return json.loads(self.kubectl("get", "--output=json"))

    def pods(self):
        return self.servers()["spec"]["replicas"]

    def storage(self):
        """The StatefulSet's identity, the sizes of its claims, and where its servers write."""
        servers = self.servers()
        claims = servers["spec"].get("volumeClaimTemplates", [])
        flags = servers["spec"]["template"]["spec"]["containers"][0]["args"]
        return (
            servers["metadata"]["uid"],
            [claim["spec"]["resources"]["requests"]["storage"] for claim in claims],
            [flag for flag in flags if flag.startswith(("--data_dir", "--in_memory"))],
        )


@pytest.fixture(scope="module")
def old_chart(tmp_path_factory):
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", COMMIT_OF_0_1_0], capture_output=True).returncode:
        pytest.skip("the chart of 0.1.0 comes from the history: run git fetch --unshallow")
    package = tmp_path_factory.mktemp("old") / "vecreduce.tgz"
    tree = f"{COMMIT_OF_0_1_0}:deploy/helm/vecreduce"
    run(*git, "archive", "--prefix=vecreduce/", f"--output={package}", tree)
    return package


# Helm 3 merges changes on the client, and Helm 4 on the server.
@pytest.fixture(params=[False, True], ids=["client-side", "server-side"])
def release(cluster, request):
    return Release(cluster, request.param)


def test_a_new_release_has_volumes_and_keeps_them(release):
    assert "100Gi volume of the default storage class" in release.upgrade()
    before = release.storage()
    assert before[1:] == (["100Gi"], [DATA_DIR])
    release.upgrade("--set=replicas=3,proxy.enabled=true,image.tag=next")
    assert (release.storage(), release.pods()) == (before, 3)


def test_an_old_release_with_volumes_keeps_them(release, old_chart):
    release.upgrade("--set=persistence.enabled=true,persistence.size=7Gi", chart=old_chart)
    before = release.storage()
    assert before[1:] == (["7Gi"], [DATA_DIR])
    for options in [[], ["--reuse-values"], ["--set=persistence.size=7Gi"]]:
        release.upgrade(*options)
        assert release.storage() == before


@pytest.mark.parametrize("options", [[], ["--reuse-values"], ["--set=image.tag=next"]])
def test_an_old_release_without_volumes_upgrades(release, old_chart, options):
    release.upgrade(chart=old_chart)
    identity, *_ = release.storage()
    for _ in range(2):
        release.upgrade(*options)
        assert release.storage() == (identity, [], ["--in_memory"])


@pytest.mark.parametrize("options", [[], ["--reuse-values"]])
def test_the_notes_say_how_an_old_release_gets_volumes(release, old_chart, options):
    release.upgrade(chart=old_chart)
    notes = release.upgrade(*options)
    (step,) = [line.split() for line in notes.splitlines() if "kubectl" in line]
    run(*step, release.where[0])
    assert "--set persistence.enabled=true" in notes
    assert "kubectl" not in release.upgrade(*options, "--set=persistence.enabled=true")
    assert release.storage()[1:] == (["100Gi"], [DATA_DIR])


@pytest.mark.parametrize(("first", "then"), [("false", "true"), ("true", "false")])
def test_a_change_of_volumes_is_refused_before_anything_changes(release, old_chart, first, then):
    release.upgrade(f"--set=persistence.enabled={first}", chart=old_chart)
    before = release.servers()
    command = release.upgrade_command(f"--set=persistence.enabled={then}")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert f"kubectl delete statefulset {release.name}" in done.stderr
    assert release.servers() == before


def test_rendered_manifests_keep_an_old_releases_volumes(release, old_chart):
    assert release.apply("--set=persistence.enabled=true", chart=old_chart) == ""
    before = release.storage()
    assert release.apply("--set=persistence.enabled=true") == ""
    assert release.storage() == before


def test_rendered_manifests_need_a_choice_for_an_old_release_without_volumes(release, old_chart):
    assert release.apply(chart=old_chart) == ""
    before = release.storage()
    assert "Forbidden" in release.apply()
    assert release.storage() == before
    assert release.apply("--set=persistence.enabled=false") == ""
    assert release.storage() == (before[0], [], ["--in_memory"])
    release.kubectl("delete")
    assert release.apply() == ""
    assert release.storage()[1:] == (["100Gi"], [DATA_DIR])


@pytest.mark.parametrize("first", ["old", "new"])
def test_turning_autoscaling_on_and_off_keeps_every_pod(release, old_chart, first):
    off, on = "--set=replicas=3,proxy.enabled=true", "--set=autoscaling.enabled=true"
    release.upgrade(off, chart=old_chart if first == "old" else CHART)
    release.upgrade(off, on)
    assert release.pods() == 3
    release.autoscale(5)
    for options in [[off, on, "--set=image.tag=next"], [off], [off, "--set=image.tag=last"]]:
        release.upgrade(*options)
        assert release.pods() == 5

    config = run("kubectl", *release.where, "get", f"configmap/{release.name}-proxy", "-o=json")
    backends = json.loads(config)["data"]["replicas.cfg"].split("\nbackend")[1:]
    assert [backend.count("server replica") for backend in backends] == [5, 3]

    # The count is now the autoscaler's, and Helm 4 must be told to take it back.
    release.upgrade("--set=replicas=2", *["--force-conflicts"] * release.server_side)
    assert release.pods() == 2


@pytest.mark.parametrize("autoscaling", ["true", "false"])
def test_an_old_release_keeps_the_pods_that_its_autoscaler_added(release, old_chart, autoscaling):
    release.upgrade("--set=replicas=3,autoscaling.enabled=true", chart=old_chart)
    release.autoscale(5)
    release.upgrade(f"--set=replicas=3,autoscaling.enabled={autoscaling}")
    assert release.pods() == 5


@pytest.mark.parametrize("volumes", ["true", "false"])
def test_an_old_release_moves_to_a_database_and_then_to_shards(release, old_chart, volumes):
    release.upgrade(f"--set=persistence.enabled={volumes},replicas=2", chart=old_chart)
    identity, claims, _ = release.storage()
    notes = release.upgrade("--reuse-values", DATABASE)
    assert release.storage() == (identity, claims, [])
    assert ("NOT THEIR VOLUMES" in notes) == bool(claims)

    def pods_by_set():
        own = f"--selector=app.kubernetes.io/instance={release.name}"
        sets = json.loads(run("kubectl", *release.where, "get", "statefulsets", own, "-o=json"))
        return {
            each["metadata"]["name"].removeprefix(release.name): each["spec"]["replicas"]
            for each in sets["items"]
        }

    release.upgrade("--reuse-values", SHARDS, "--set=autoscaling.enabled=true")
    assert pods_by_set() == {"-0of2": 2, "-1of2": 2}
    release.autoscale(5, shard="-1of2")
    release.upgrade("--reuse-values", "--set=image.tag=next")
    assert pods_by_set() == {"-0of2": 2, "-1of2": 5}


def test_an_old_release_shrinks_when_asked_to(release, old_chart):
    release.upgrade("--set=replicas=3", chart=old_chart)
    release.upgrade("--set=replicas=2")
    assert release.pods() == 2


def test_rendered_manifests_keep_every_pod_when_autoscaling_is_turned_on(release):
    assert release.apply("--set=replicas=3") == ""
    assert release.apply("--set=replicas=3,autoscaling.enabled=true") == ""
    assert release.pods() == 3
    release.autoscale(5)
    looking = ["--dry-run=server", "--is-upgrade", release.where[0]]
    assert release.apply("--set=replicas=3", *looking) == ""
    assert release.pods() == 5
