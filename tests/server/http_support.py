"""Requests to a server's HTTP port, whole or byte by byte."""

import http.client
import json
import re
import socket
from typing import NamedTuple

from support import Server

JSON = {"Content-Type": "application/json"}
SUM = {"input": {"floats": [1, 2]}}
_SERVICES = {
    "TensorService": ("Put", "Get", "List", "Delete"),
    "TableService": ("Upsert", "Update", "DeleteRows", "GetRows", "CountRows", "DropTable"),
}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    @property
    def error(self):
        assert self.headers["Content-Type"] == "application/json"
        return self.status, json.loads(self.body)["code"]

    @property
    def message(self):
        return json.loads(self.body)["message"]


def path_of(method):
    service = next((s for s, names in _SERVICES.items() if method in names), "ReductionService")
    return method if method.startswith("/") else f"/vecreduce.v1.{service}/{method}"


def read_reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return Reply(response.status, response.headers, response.read())


def is_closed(connection):
    """Waits until the server closes it, or sends something."""
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True


def address_of(server):
    return re.search(r"http_listen=(\S+)", server.log())[1]


def call(server, method, body=b"", headers=JSON, verb="POST", tls=None):
    if tls:
        connection = http.client.HTTPSConnection(address_of(server), timeout=30, context=tls)
    else:
        connection = http.client.HTTPConnection(address_of(server), timeout=30)
    try:
        sent = json.dumps(body) if isinstance(body, dict) else body
        connection.request(verb, path_of(method), sent, headers)
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


class HttpServer(Server):
    def __init__(self, *flags):
        super().__init__("--in_memory", "--http_listen=127.0.0.1:0", *flags)
        self.http_address = address_of(self)

    call = call

    def connect(self):
        host, port = self.http_address.split(":")
        return socket.create_connection((host, int(port)), timeout=30)

    def begin(self, method, length, *headers):
        """A connection that has sent a request's head and none of its body."""
        lines = [f"POST {path_of(method)} HTTP/1.1", "Host: localhost", *headers]
        lines += ["Content-Type: application/json", f"Content-Length: {length}", "", ""]
        connection = self.connect()
        connection.sendall("\r\n".join(lines).encode())
        return connection

    def ended(self, method, code):
        return self.metric("grpc_server_handled_total", grpc_method=method, grpc_code=code)
