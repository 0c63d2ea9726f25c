"""The package installs outside the checkout, and its generated code matches proto/."""

import os
import shutil
import sys

import pytest
from google.protobuf import descriptor_pb2

from support import PACKAGE, ROOT, need, run
from vecreduce.v1 import admin_pb2, peer_pb2, reduction_pb2, table_pb2, tensor_pb2

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# The floors in pyproject.toml, which have no wheels for later Pythons.
FLOORS = ["grpcio==1.51.*", "numpy==1.24.*", "protobuf==4.21.*", "pyarrow==16.*"]
OLDEST = FLOORS if sys.version_info < (3, 12) else []

MAIN_JOB = """
import asyncio, pathlib, sys, vecreduce
assert pathlib.Path(vecreduce.__file__).is_relative_to(sys.prefix)
assert pathlib.Path(vecreduce.__file__).with_name("py.typed").exists()
with vecreduce.Client(sys.argv[1]) as client, client.stream() as stream:
    docs = client.put("docs", [[1.0, 0.0], [3.0, 4.0]])
    print(stream.similarity([6, 8], docs, top_k=2).result().indices)
print(asyncio.run(vecreduce.AsyncClient(sys.argv[1]).normalize(docs)).norms)
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy of the package as it is now, committed or not."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE, tmp_path / "checkout/client/python", ignore=ignored)
    return tmp_path / "checkout"


def install_and_use(folder, address, *requirements):
    clean = {"cwd": folder, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    run(sys.executable, "-m", "venv", "--without-pip", "env", **clean)
    run(
        *PIP,
        "--python",
        folder / "env/bin/python",
        "install",
        "--no-compile",
        *requirements,
        **clean,
    )
    assert run(folder / "env/bin/python", "-c", MAIN_JOB, address, **clean) == "[1 0]\n[1. 5.]\n"
    (folder / "vectors.csv").write_text("x,y\n1,3\n")
    command = f"normalize vectors.csv --norm l1 --server {address}".split()
    assert run(folder / "env/bin/vecreduce", *command, **clean) == "x,y\n0.25,0.75\n"


def test_install_from_a_wheel(checkout, tmp_path, client):
    run(*PIP, "wheel", "--no-deps", "-w", tmp_path, checkout / "client/python")
    shutil.rmtree(checkout)
    install_and_use(tmp_path, client.address, *tmp_path.glob("vecreduce-*.whl"))


def test_install_from_git_with_the_oldest_dependencies(checkout, tmp_path, client):
    need("git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", checkout]
    for command in ("init", "add .", "commit --no-gpg-sign -m package"):
        run(*git, *command.split())
    url = f"git+{checkout.as_uri()}#subdirectory=client/python"
    install_and_use(tmp_path, client.address, url, *OLDEST)


def modules_after(code):
    script = f"import sys, vecreduce; {code}; print(*sys.modules)"
    return set(run(sys.executable, "-c", script, cwd=PACKAGE / "src").split())


def test_calls_on_arrays_and_lists_import_no_large_package(client):
    calls = f"vecreduce.Client({client.address!r}).reduce_by_key([1.5, 2], ['a', None])"
    assert not {"pandas", "pyarrow", "polars", "scipy", "torch"} & modules_after(calls)


def test_the_command_imports_no_optional_package():
    assert not {"scipy", "matplotlib", "torch", "tqdm"} & modules_after("import vecreduce.cli.main")


def test_generated_code_matches_the_proto_files(tmp_path):
    need("protoc")
    protos = sorted(ROOT.glob("proto/vecreduce/v1/*.proto"))
    run("protoc", f"-I{ROOT}/proto", f"--descriptor_set_out={tmp_path}/set", *protos)
    files = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file

    def drop_json_names(messages):
        for message in messages:
            drop_json_names(message.nested_type)
            for field in message.field:
                field.ClearField("json_name")

    for file in files:
        drop_json_names(file.message_type)
    committed = {
        module.DESCRIPTOR.serialized_pb
        for module in (admin_pb2, peer_pb2, reduction_pb2, table_pb2, tensor_pb2)
    }
    assert {file.SerializeToString() for file in files} == committed, (
        "run client/python/generate.sh"
    )
