"""TableService's calls as any gRPC client makes them, for what the Python client would not send."""

import contextlib

import grpc
import pytest

from vecreduce.v1 import table_pb2 as pb


class Calls:
    def __init__(self, server):
        self._channel = grpc.insecure_channel(server.address)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._channel.close()

    def stream(self, method, requests):
        """Its replies, as they come."""
        rpc = self._channel.stream_stream(
            f"/vecreduce.v1.TableService/{method}",
            lambda request: request.SerializeToString(),
            getattr(pb, f"{method}Response").FromString,
        )
        return rpc((getattr(pb, f"{method}Request")(**fields) for fields in requests), timeout=60)

    def __call__(self, method, *later, **first):
        """The one reply to a message with the fields `first`, and others with those of `later`."""
        (reply,) = self.stream(method, [first, *later])
        return reply


@contextlib.contextmanager
def refused(code, *words):
    with pytest.raises(grpc.RpcError) as failure:
        yield
    assert failure.value.code().name == code, failure.value.details()
    for word in words:
        assert word in failure.value.details()


def texts(*values):
    return {"texts": values}


def integers(*values):
    return {"integers": values}


def numbers(*values):
    return {"numbers": values}


def vectors(*rows, dtype="FLOAT32"):
    flat = [element for row in rows for element in row]
    listed = {"doubles" if "FLOAT" in dtype else "ints": flat}
    return {"tensor": {"shape": [len(rows), len(rows[0])], "dtype": f"DATA_TYPE_{dtype}"} | listed}
