"""Isolation as a property: namespaces on one server answer as separate servers do.

The tenants draw on the same few names and write ids, so any leak between them changes an answer.
"""

import collections
import contextlib
import http.client
import json
import random
import re

import grpc
import pytest
from google.protobuf import json_format
from sharding import Shards

from postgres import shared as postgres
from support import Server
from vecreduce._channel import methods_of
from vecreduce.v1 import reduction_pb2, table_pb2, tensor_pb2

CALLS = 400  # between two restarts
HTTP = "--http_listen=127.0.0.1:0"
QUOTA = "max_bytes=256KiB"
PAST_QUOTA = {"dtype": "DATA_TYPE_FLOAT32", "shape": [18_000, 4], "data": "AAAA" * 96_000}
NAMES = ["a", "b", "c", "acme", "acme.a"]
RPCS = {
    method.name: (module, method)
    for module in (reduction_pb2, table_pb2, tensor_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
TABLE_METHODS = set(table_pb2.DESCRIPTOR.services_by_name["TableService"].methods_by_name)
STREAMED = {"Normalize": "normalize", "Reduce": "reduce", "Similarity": "similarity"}
BLOCKS_IN, BLOCKS_OUT = {"Put", "Upsert", "Update"}, {"Get", "GetRows"}


class Calls:
    """Requests in protobuf's JSON. Many are valid, and the rest fail in many ways."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def next(self):
        makers = [self.put] * 4 + [self.upsert] * 3 + [self.compute] * 6
        makers += [self.read, self.read_table, self.change_table] * 2 + [self.delete]
        return self.random.choice(makers)()

    def next_on_a_table(self):
        """One that shards answer together."""
        return self.random.choice([self.upsert, self.read_table, self.change_table, self.search])()

    def sometimes(self, share, **fields):
        return fields if self.random.random() < share else {}

    def name(self):
        return self.random.choice([*NAMES * 8, "acme/a", "../a"])

    def write_id(self):
        prefix = self.random.choice(["", "acme/"])
        return self.sometimes(0.3, write_id=f"{prefix}{self.random.randrange(30)}")

    def matrix(self, rows):
        return {"shape": [rows, 4], "floats": self.random.choices(range(-9, 10), k=4 * rows)}

    def numbers(self):
        return {"ints": self.random.sample(range(4), 2)}

    def ids(self, count=2):
        return {"texts": [f"id{n}" for n in self.random.sample(range(6), count)]}

    def where(self):
        year = {"column": "year", "gte": {"integer": self.random.randrange(4)}}
        return self.random.choice([year, {"column": "tag", "eq": {"text": "x"}}])

    def resident(self):
        take = self.random.choice([self.numbers(), self.numbers(), {"name": "c"}])
        return {"name": self.name(), **self.sometimes(0.25, take=take)}

    def put(self):
        rows = self.random.choice(
            [self.matrix(n) for n in (2, 5, 50)] * 3 + [self.resident()] * 3 + [PAST_QUOTA]
        )
        how = [{}, {}, {"append": True}, {"persist": False}, {"if_exists": True}]
        how += [{"at_rows": self.numbers(), "rows": self.matrix(2)}, {"rows": self.numbers()}]
        return "Put", {"name": self.name(), "rows": rows} | self.random.choice(
            how
        ) | self.write_id()

    def delete(self):
        return "Delete", {"name": self.name(), **self.write_id()}

    def read(self):
        get = {"name": self.name(), **self.sometimes(0.3, take=self.numbers())}
        return self.random.choice([("Get", get), ("List", self.sometimes(0.3, names=NAMES[:2]))])

    def columns(self):
        return {
            "id": self.ids(3),
            "vector": {"tensor": self.matrix(3)},
            "year": {"integers": self.random.choices(range(4), k=3)},
            "tag": {"texts": self.random.choices("xyz", k=3)},
        }

    def upsert(self):
        options = self.sometimes(0.15, only_new=True) | self.write_id()
        return "Upsert", {"table": self.name(), "columns": self.columns(), **options}

    def change_table(self):
        method, fields = self.random.choice(
            [
                ("Update", {"columns": {"id": self.ids(1), "year": {"integers": [9]}}}),
                ("DeleteRows", {"ids": self.ids()}),
                ("DeleteRows", {"where": self.where()}),
                ("DropTable", {}),
            ]
        )
        return method, {"table": self.name(), **fields, **self.write_id()}

    def read_table(self):
        rows = {"table": self.name(), **self.sometimes(0.5, where=self.where())}
        return self.random.choice([("GetRows", rows), ("CountRows", rows), ("ListTables", {})])

    def search(self):
        corpus = {"table": self.name(), "column": "vector"}
        fields = {"queries": self.matrix(1), "corpus": corpus, "top_k": 2, "columns": ["tag"]}
        return "Similarity", fields | self.sometimes(0.5, where=self.where())

    def compute(self):
        column = self.random.random() < 0.4
        data = {"table": self.name(), "column": "vector"} if column else self.resident()
        method, fields, result = self.random.choice(
            [
                ("Normalize", {"input": data}, "normalized"),
                ("Reduce", {"input": data}, "values"),
                ("Similarity", {"queries": self.matrix(1), "corpus": data, "top_k": 2}, "scores"),
            ]
        )
        if column and method == "Similarity":
            fields |= self.sometimes(0.5, where=self.where())
        output = {"store": {result: self.name()}, **self.write_id()}
        return method, fields | self.sometimes(0.3, output=output)


class Tenant:
    """A token's view of a server, through any door."""

    def __init__(self, token):
        self.headers = {"authorization": f"Bearer {token}"}
        self.versions = {}

    def connect(self, server, stack):
        self.methods = methods_of(stack.enter_context(grpc.insecure_channel(server.address)))
        address = re.search(r"http_listen=(\S+)", server.log())[1]
        self.http = stack.enter_context(contextlib.closing(http.client.HTTPConnection(address)))

    def call(self, door, method, fields):
        """The status and the answer, with each version replaced by when it was first seen."""
        status, answer = getattr(self, f"by_{door}")(method, fields)
        text = json.dumps(answer, sort_keys=True)
        # The memory of dead rows is freed in the background, so this figure varies.
        text = re.sub(r"\d+ of this namespace's quota", "some", text)
        return status, re.sub(r"(?<![\d.])\d{16}(?!\d)", self.rank, text)

    def rank(self, version):
        return f"v{self.versions.setdefault(version[0], len(self.versions))}"

    def by_grpc(self, method, fields):
        module, rpc = RPCS[method]
        request = json_format.ParseDict(fields, getattr(module, rpc.input_type.name)())
        sent = iter([request]) if method in BLOCKS_IN | {"Stream"} else request
        try:
            reply = self.methods[method](sent, metadata=tuple(self.headers.items()), timeout=60)
            replies = list(reply) if method in BLOCKS_OUT | {"Stream"} else [reply]
        except grpc.RpcError as failure:
            return failure.code().name, failure.details()
        return "OK", [json_format.MessageToDict(reply) for reply in replies]

    def by_stream(self, method, fields):
        _, [reply] = self.by_grpc("Stream", {STREAMED[method]: fields})
        return "STREAM_ERROR" if "error" in reply else "OK", reply

    def by_http(self, method, fields):
        path = f"/{RPCS[method][1].containing_service.full_name}/{method}"
        headers = self.headers | {"content-type": "application/json"}
        self.http.request("POST", path, json.dumps(fields), headers)
        reply = json.load(self.http.getresponse())
        return reply.get("code", "ok").upper(), reply


def token_flag(folder, name, lines):
    (folder / f"{name}.tokens").write_text("\n".join(lines))
    return f"--token_file={folder}/{name}.tokens"


class Comparison:
    """Each tenant makes the same calls on shared servers and on a server of its own."""

    def __init__(self, folder, spaces, seed):
        self.folder, self.spaces = folder, spaces
        self.calls, self.seen = Calls(seed), collections.Counter()
        self.together, self.apart = ({space: Tenant(space) for space in spaces} for _ in range(2))
        lines = [f"{space} write namespace={space} {QUOTA}" for space in spaces]
        self.shared_flags = token_flag(folder, "shared", lines), HTTP

    def alone(self, space):
        tokens = token_flag(self.folder, space, [f"{space} write {QUOTA}"])
        return Server(tokens, HTTP, f"--data_dir={self.folder}/{space}")

    def run(self, shared_servers, draw):
        with contextlib.ExitStack() as stack:
            for space, shared in zip(self.spaces, shared_servers, strict=True):
                self.together[space].connect(shared, stack)
                self.apart[space].connect(stack.enter_context(self.alone(space)), stack)
            for step in range(CALLS):
                space = self.calls.random.choice(self.spaces)
                method, fields = draw()
                doors = ["grpc", "http", "stream"][: 2 + (method in STREAMED)]
                door = self.calls.random.choice(doors)
                expected = self.apart[space].call(door, method, fields)
                answer = self.together[space].call(door, method, fields)
                assert answer == expected, (step, space, door, method, fields)
                self.seen.update([(method, answer[0]), (door, answer[0]), answer[0]])

    def assert_reached(self, methods, codes):
        seen = self.seen
        assert all(seen[way, "OK"] for way in {"grpc", "stream", "http", *methods}), seen
        assert all(seen[code] for code in ("NOT_FOUND", "ALREADY_EXISTS", *codes)), seen
        assert not seen.keys() & {"INTERNAL", "UNKNOWN", "UNAVAILABLE", "UNIMPLEMENTED"}, seen


@pytest.mark.parametrize(("seed", "spaces"), [(1, ["acme", "default"]), (2, ["acme", "a"])])
def test_namespaces_answer_as_separate_servers_do(tmp_path, seed, spaces):
    comparison = Comparison(tmp_path, spaces, seed)
    for _ in range(2):  # the second life begins with what the first left on disk
        with Server(*comparison.shared_flags, f"--data_dir={tmp_path}/shared") as shared:
            comparison.run([shared, shared], comparison.calls.next)
    methods = {"Put", "Get", "List", "Delete", *STREAMED, *TABLE_METHODS}
    comparison.assert_reached(methods, ["RESOURCE_EXHAUSTED"])


def test_namespaces_on_shards_answer_as_separate_servers_do(tmp_path):
    comparison = Comparison(tmp_path, ["acme", "default"], seed=3)
    url = postgres().url(postgres().create())
    with Shards(url, 2, *comparison.shared_flags) as shards:
        for servers in shards.servers, shards.servers[::-1]:
            comparison.run(servers, comparison.calls.next_on_a_table)
    comparison.assert_reached({"Similarity", *TABLE_METHODS}, [])
