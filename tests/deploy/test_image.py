"""The image and the wheel, run by buildah. VECREDUCE_IMAGE_ARGS replaces their build arguments."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from deployment import daemon, free_port, write_secrets

import vecreduce
from support import ROOT, run

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="building the base images needs root")

STORE = ROOT / "build/image"
ARGUMENTS = os.environ.get("VECREDUCE_IMAGE_ARGS", "CUDA=OFF").split()
BUILDAH = ["buildah", f"--root={STORE}/root", f"--runroot={STORE}/run", "--storage-driver=vfs"]


@pytest.fixture(scope="module")
def image():
    options = [f"--build-arg={argument}" for argument in ARGUMENTS]
    subprocess.run([ROOT / "tests/deploy/build-image.sh", STORE, *options], check=True)
    described = run(*BUILDAH, "inspect", "--type=image", "localhost/vecreduce")
    return json.loads(described)["Docker"]["config"]


@pytest.fixture
def container(image):
    name = run(*BUILDAH, "from", "--pull-never", "localhost/vecreduce").strip()
    yield name
    run(*BUILDAH, "rm", name)


def inside(container, *options):
    return [*BUILDAH, "run", "--isolation=chroot", *options, container, "--"]


def server_process(marker):
    """The /proc folder of the server that was given this flag."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            arguments = (process / "cmdline").read_text().split("\0")
            if arguments[0].endswith("vecreduce-server") and marker in arguments:
                return process
    return pytest.fail("the server is not running")


def test_it_serves_over_tls_as_non_root_and_reports_health(image, container, tmp_path):
    tls, token = write_secrets(tmp_path)
    run("chmod", "-R", "a+rX", tmp_path)
    port, health = free_port(), f"127.0.0.1:{free_port()}"
    flags = [
        f"--listen=127.0.0.1:{port}",
        f"--health_listen={health}",
        "--metrics_listen=127.0.0.1:0",
        "--tls_cert=/secrets/tls/tls.crt",
        "--tls_key=/secrets/tls/tls.key",
        "--token_file=/secrets/tokens/tokens",
    ]
    start = [*inside(container, f"--volume={tmp_path}:/secrets:ro"), *image["Entrypoint"], *flags]
    # The container shares this host's ports, so its health check is moved to a free one.
    (default,) = [a.split("=")[1] for a in image["Entrypoint"] if a.startswith("--health_listen")]
    check = [word.replace(default, health) for word in image["Healthcheck"]["Test"][1:]]
    assert check[-1].endswith(health)

    with daemon(port, *start) as running:
        process = server_process(flags[0])
        try:
            assert "Uid:\t10001\t10001" in (process / "status").read_text()
            assert "/opt/vecreduce/lib/libgrpc.so" in (process / "maps").read_text()
            address = f"127.0.0.1:{port}"
            with vecreduce.Client(address, tls=vecreduce.Tls(**tls), token=token) as client:
                assert client.normalize(client.put("kept", [3.0, 4.0], persist=True)).norms == 5
            run(*inside(container), *check)
        finally:
            os.kill(int(process.name), signal.SIGTERM)
        assert running.wait(60) == 0
    assert subprocess.run([*inside(container), *check]).returncode != 0


def test_it_finds_a_driver_where_gke_mounts_it(container, tmp_path):
    # The loader goes by a library's name, so any library can stand for the driver.
    run("cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "libcuda.so.1")
    run("chmod", "-R", "a+rX", tmp_path)
    mounted = inside(container, f"--volume={tmp_path}:/usr/local/nvidia/lib64:ro")
    loaded = run(*mounted, "env", "LD_PRELOAD=libcuda.so.1", "cat", "/proc/self/maps")
    assert "/usr/local/nvidia/lib64/libcuda.so.1" in loaded


def test_it_holds_no_build_tools(container):
    files = run(*inside(container), "find", "/opt", "/usr/local/bin", "-type", "f").split()
    assert "/opt/vecreduce/licenses/libgrpc/LICENSE" in files
    others = [file for file in files if ".so" not in file and "/licenses/" not in file]
    assert sorted(map(os.path.basename, others)) == ["platform.txt", "vecreduce-server"]
    assert "g++" not in run(*inside(container), "ls", "/usr/bin")


FIRST_MINUTE = """
apt-get update -qq && apt-get install -y -qq --no-install-recommends python3-venv >/dev/null
python3 -m venv /env && /env/bin/pip install -q /dist/*.whl
setpriv --reuid=65534 /env/bin/python -c '
import vecreduce
with vecreduce.local() as client:
    print(client.similarity([6, 8], client.put("docs", [[1, 0], [3, 4]]), top_k=2).indices)'
"""


@pytest.mark.usefixtures("image")  # for its base, and for what it has compiled
def test_the_wheel_needs_only_python():
    subprocess.run(["env", *ARGUMENTS, ROOT / "run", "wheel"], check=True)
    bare = run(*BUILDAH, "from", "--pull-never", "localhost/base").strip()
    try:
        mounted = inside(bare, f"--volume={ROOT}/dist:/dist:ro")
        assert run(*mounted, "sh", "-ec", FIRST_MINUTE).endswith("[1 0]\n")
    finally:
        run(*BUILDAH, "rm", bare)
