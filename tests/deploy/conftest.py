"""A real API server. It has no node and no controllers, so no pod runs."""

import json
import secrets
import subprocess

import pytest
import yaml
from deployment import daemon, free_port

from support import run, wait_until


def stand_in_for(kind):
    """A definition that lets the Prometheus Operator's kind in, without checking its fields."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The option that points kubectl and helm at the API server, and at no other."""
    folder = tmp_path_factory.mktemp("kubernetes")
    etcd_port, port, token = free_port(), free_port(), secrets.token_hex(16)
    store, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{free_port()}"
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    option = f"--kubeconfig={folder}/config"
    etcd = [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
    ]
    api = [
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={folder}/accounts.key",
        f"--service-account-signing-key-file={folder}/accounts.key",
        f"--service-account-issuer=https://127.0.0.1:{port}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    with daemon(etcd_port, "etcd", *etcd), daemon(port, "kube-apiserver", *api):
        ready = ["kubectl", option, "get", "--raw=/readyz"]
        wait_until(lambda: subprocess.run(ready, capture_output=True).returncode == 0)
        run("kubectl", option, "create", "namespace", "ns")
        run("kubectl", option, "label", "ns/ns", "pod-security.kubernetes.io/warn=restricted")
        kinds = yaml.safe_dump_all(map(stand_in_for, ["ServiceMonitor", "PrometheusRule"]))
        run("kubectl", option, "create", "--filename=-", input=kinds)
        run("kubectl", option, "wait", "--for=condition=Established", "crd", "--all")
        yield option
