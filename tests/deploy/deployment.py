"""What the tests of deploy/ share. They also use the Python client's `support` module."""

import contextlib
import json
import socket
import subprocess
import tempfile

import yaml

from support import ROOT, run, wait_until

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/vecreduce"
EVERY_OPTION = f"--values={ROOT}/tests/deploy/every-option.yaml"
DATABASE = "--set=database.secretName=postgres"
SHARDS = f"{DATABASE},shards=2"
HOST = "r-vecreduce.ns.svc"  # of the release that `render` makes


def render(*options):
    """The chart's objects, by kind and name."""
    text = run("helm", "template", "r", CHART, "--namespace=ns", *options)
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def compose(*files):
    """The services of these files of deploy/compose, laid over each other."""
    options = [f"--file={DEPLOY}/compose/{file}" for file in files]
    return json.loads(run("docker-compose", *options, "config", "--format=json"))["services"]


def server_pod(objects, name="r-vecreduce"):
    return objects["StatefulSet", name]["spec"]["template"]["spec"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def daemon(port, *command):
    """Runs a program that listens on this loopback port. Its log shows if the test fails."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_until(lambda: process.poll() is not None or is_open(port))
            assert process.poll() is None, f"{command[0]} did not start"
            yield process
        finally:
            process.kill()
            process.wait()
            log.seek(0)
            print(log.read()[-4000:])


def write_secrets(folder):
    """The files of the chart's two Secrets. The certificate is its own authority."""
    (folder / "tls").mkdir()
    (folder / "tokens").mkdir()
    key, certificate = folder / "tls/tls.key", folder / "tls/tls.crt"
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    run(*make, "-addext", f"subjectAltName=DNS:{HOST}", "-keyout", key, "-out", certificate)
    (folder / "tls/ca.crt").write_text(certificate.read_text())
    (folder / "tokens/tokens").write_text("0123456789abcdef0123456789abcdef write\n")
    tls = {"ca_file": certificate, "cert_file": certificate, "key_file": key, "server_name": HOST}
    return tls, "0123456789abcdef0123456789abcdef"


def local_flags(pod, folder, health_port):
    """The pod's flags, with its volumes in `folder` and its health port on loopback."""
    container = pod["containers"][0]
    flags = container["args"]
    for mount in container["volumeMounts"]:
        if mount["name"] != "tmp":
            local = folder / mount["name"]
            local.mkdir(exist_ok=True)
            flags = [flag.replace(f"={mount['mountPath']}", f"={local}") for flag in flags]
    probed = f"=0.0.0.0:{container['readinessProbe']['grpc']['port']}"
    flags = [flag.replace(probed, f"=127.0.0.1:{health_port}") for flag in flags]
    return [*flags, "--backend=cpu", "--log_format=text"]
