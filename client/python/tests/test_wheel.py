"""Installing the repository's root, which adds a server to the client. Nothing is compiled here."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from support import ROOT, SERVER, need, run

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
BACKEND = os.environ.get("VECREDUCE_TEST_BACKEND", "cpu")

USE = f"""
import importlib.metadata, json, vecreduce
with vecreduce.local(backend={BACKEND!r}) as client:
    assert client.normalize([3.0, 4.0]).norms == 5
package = importlib.metadata.distribution("vecreduce")
print(json.dumps([package.read_text("WHEEL"), package.requires]))
"""


@pytest.fixture
def url(tmp_path):
    """A repository of what the build reads before it compiles, committed here or not."""
    need("git")
    clone = tmp_path / "clone"
    for folder in ("client/python", "release", "scripts"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", clone)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", clone]
    for command in ("init", "add .", "commit --no-gpg-sign -m package"):
        run(*git, *command.split())
    return f"git+{clone.as_uri()}"


def test_the_installed_package_runs_its_own_server(url, tmp_path):
    (tmp_path / "server/bin").mkdir(parents=True)
    shutil.copy(SERVER, tmp_path / "server/bin/vecreduce-server")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    setting = f"--config-settings=server={tmp_path}/server"
    run(*PIP, "--python", python, "install", "--no-deps", "--no-compile", setting, url)
    shutil.rmtree(tmp_path / "server")

    # The dependencies are borrowed, since test_package.py installs them.
    clean = {"cwd": tmp_path, "env": {"PYTHONPATH": sysconfig.get_path("purelib")}}
    wheel, requires = json.loads(run(python, "-c", USE, **clean))
    assert "Tag: py3-none-linux_" in wheel  # a server built like this one is not for any Linux
    assert any(requirement.startswith("grpcio") for requirement in requires)
    version = run(tmp_path / "env/bin/vecreduce", "serve", "--version", **clean)
    assert version == run(SERVER, "--version")


def test_missing_system_packages_are_named_together(url, tmp_path):
    query = "case $* in *libhwy-dev | *cmake) exit 1;; *) printf installed;; esac"
    for name, script in {"cmake": "exit 127", "dpkg-query": query}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [*PIP, "wheel", "--no-deps", url]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=tmp_path)
    assert done.returncode != 0
    assert "apt-get install cmake libhwy-dev\n" in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
