"""Servers that share one database."""

import contextlib
import subprocess

import grpc
import pytest

import postgres
import vecreduce
from support import SERVER, Server
from vecreduce.v1 import table_pb2, tensor_pb2


class Replica(Server):
    """A server with a client that never retries, and a wire to its database that can be broken."""

    def __init__(self, cluster, database, *flags):
        self.wire = postgres.Wire(cluster.port)
        url = cluster.url(database, self.wire.port) + "&connect_timeout=2"
        super().__init__(f"--database={url}", "--cpu_threads=1", *flags)
        self.client = self.connect()
        self._channel = grpc.insecure_channel(self.address)

    def connect(self, **options):
        return vecreduce.Client(self.address, retry=vecreduce.Retry(1), timeout=30, **options)

    def send(self, request, timeout=30, before_end=lambda: None):
        """Makes a write of one message, which may have an id of the caller's choosing."""
        name = request.DESCRIPTOR.name.removesuffix("Request")
        module = tensor_pb2 if hasattr(tensor_pb2, f"{name}Request") else table_pb2
        (service,) = module.DESCRIPTOR.services_by_name.values()
        call = self._channel.stream_unary(f"/{service.full_name}/{name}")

        def messages():
            yield request.SerializeToString()
            before_end()

        reply = call(messages(), timeout)
        return getattr(module, f"{name}Response").FromString(reply)

    def lose_database(self):
        self.wire.refusing = True
        self.wire.cut()

    def kill(self):
        super().kill()
        self.wire.__exit__()


class Fleet(contextlib.ExitStack):
    def __init__(self, cluster):
        super().__init__()
        self.cluster = cluster
        self.database = cluster.create()
        self.url = cluster.url(self.database)

    def start(self, *flags):
        return self.enter_context(Replica(self.cluster, self.database, *flags))

    def sql(self, statement):
        return self.cluster.sql(self.database, statement)


@pytest.fixture(name="fleet")
def fleet_fixture():
    with Fleet(postgres.shared()) as fleet:
        yield fleet


def append(name, value, write_id, **fields):
    rows = tensor_pb2.Tensor(ints=[value])
    return tensor_pb2.PutRequest(name=name, rows=rows, append=True, write_id=write_id, **fields)


def run_server(*flags, **options):
    """The exit status and the output of a server that ends by itself."""
    quiet = ["--backend=cpu", "--listen=127.0.0.1:0", "--metrics_listen="]
    command = [SERVER, *quiet, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    return done.returncode, done.stdout + done.stderr
