"""What a real API server makes of the chart's objects."""

import subprocess

import pytest
import yaml
from deployment import CHART, DATABASE, EVERY_OPTION, SHARDS, render

from support import run


def dry_run(cluster, text):
    """What the server objects to, the restricted Pod Security Standard included."""
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    command = ["kubectl", cluster, "create", "--namespace=ns", *strictly, "--filename=-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert bool(done.stderr) == (done.returncode != 0)
    return done.stderr


@pytest.mark.parametrize(
    "values",
    [
        [],
        ["--set=backend=cpu,proxy.enabled=true"],
        [DATABASE],
        [EVERY_OPTION],
        [EVERY_OPTION, SHARDS],
    ],
)
def test_a_strict_dry_run_passes(cluster, values):
    assert dry_run(cluster, run("helm", "template", "r", CHART, *values)) == ""


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [("livenessProbe", "livelyProbe", "unknown field"), ("- ALL", "- KILL", "PodSecurity")],
)
def test_the_dry_run_finds_faults(cluster, right, wrong, complaint):
    text = yaml.safe_dump_all(render().values())
    assert complaint in dry_run(cluster, text.replace(right, wrong))
