"""What calls over HTTP answer, and whom they refuse."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from http_support import JSON, SUM, HttpServer, read_reply

import vecreduce
from support import ROOT, need, run, wait_until
from vecreduce.v1 import reduction_pb2


@pytest.fixture(scope="module")
def web():
    with HttpServer("--max_message_bytes=6MiB") as server:
        yield server


def test_the_docs_show_the_real_replies(web):
    need("curl")
    blocks = re.findall(r"^```sh\n(curl.*?)^```", (ROOT / "docs/http.md").read_text(), re.M | re.S)
    assert len(blocks) == 2
    for block in blocks:
        script = block.replace("127.0.0.1:8080", web.http_address)
        out = run("bash", "-ec", script.replace("curl", "curl --noproxy '*' --fail-with-body"))
        assert json.loads(out.splitlines()[-1]) == json.loads(block.rpartition("\n# ")[2])


def test_json_gives_the_bits_that_grpc_gives(web):
    rows = np.random.default_rng(1).standard_normal((20, 33)).astype(np.float32)
    sent = {"input": {"shape": rows.shape, "floats": rows.ravel().tolist()}}
    got = np.float32(web.call("Normalize", sent).json["normalized"]["floats"])
    with vecreduce.Client(web.address) as client:
        assert got.tobytes() == client.normalize(rows).normalized.tobytes()


@pytest.mark.parametrize(("field", "dtype"), [("floats", "f4"), ("doubles", "f8"), ("ints", "i8")])
def test_any_number_survives_both_ways(web, field, dtype):
    values = np.frombuffer(np.random.default_rng(2).bytes(16_000), dtype)
    if field == "ints":
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        edges = [-0.0, np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal]
    values = np.append(values[np.isfinite(values)], np.array(edges, dtype))
    assert web.call("Put", {"name": field, "rows": {field: values.tolist()}}).status == 200
    raw = web.call("Get", {"name": field, "raw": True}).json["rows"]["data"]
    assert base64.b64decode(raw) == values.tobytes()

    reply = web.call("Get", {"name": field}).body
    listed = json.loads(reply, parse_int=float)["rows"][field]
    assert np.array(listed).astype(dtype).tobytes() == values.tobytes()
    # As the server wrote them.
    again = reply.replace(b'{"rows"', b'{"name":"again","rows"')
    assert web.call("Put", re.sub(rb',"version":"\d+"', b"", again)).status == 200
    raw = web.call("Get", {"name": "again", "raw": True}).json["rows"]["data"]
    assert np.array_equal(np.frombuffer(base64.b64decode(raw), dtype), values)


def test_the_binary_form_works_too(web):
    request = reduction_pb2.ReduceRequest(input={"floats": [1, 2]}).SerializeToString()
    reply = web.call("Reduce", request, {"Content-Type": "application/proto"})
    assert reply.headers["Content-Type"] == "application/proto"
    assert reduction_pb2.ReduceResponse.FromString(reply.body).values.floats == [3]
    assert web.call("Reduce", b"\xff", {"Content-Type": "application/proto"}).status == 400


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (json.dumps(SUM), "Application/JSON; charset=utf-8"),
        (b"\xef\xbb\xbf" + json.dumps(SUM, indent=1).replace("\n", "\r\n").encode(), None),
        ([b'{"input": {"flo', b'ats": [1, 2]}}'], None),
    ],
    ids=["charset", "saved on Windows", "chunked"],
)
def test_bodies_as_clients_send_them(web, body, content_type):
    headers = {"Content-Type": content_type or "application/json"}
    assert web.call("Reduce", body, headers).json["values"]["floats"] == [3]


def test_a_reply_of_several_blocks_comes_whole_if_it_fits(web):
    rows = np.random.default_rng(3).standard_normal((3000, 256)).astype(np.float32)
    with vecreduce.Client(web.address) as client:
        client.put("blocks", rows)
        got = web.call("Get", {"name": "blocks", "raw": True}).json["rows"]
        assert got["shape"] == ["3000", "256"]
        assert base64.b64decode(got["data"]) == rows.tobytes()
        for times in (2, 3):  # the first fits until it becomes base64
            client.put("blocks", np.tile(rows, (times, 1)))
            reply = web.call("Get", {"name": "blocks", "raw": True})
            assert reply.error == (429, "resource_exhausted")
            assert "--max_message_bytes" in reply.message


def test_rows_of_several_blocks_keep_their_missing_values(web):
    count = 3000
    years = [None if row % 7 == 0 else row for row in range(count)]
    vectors = np.arange(2 * count, dtype=np.float32).reshape(count, 2)
    texts = [None if row % 5 == 0 else f"{row:01500}" for row in range(count)]
    with vecreduce.Client(web.address) as client:
        rows = {"id": range(count), "year": years, "vector": vectors, "text": texts}
        client.table("blocks").upsert(rows)
    got = web.call("GetRows", {"table": "blocks", "limit": count - 1}).json
    columns = got["columns"]
    assert got["nextPageToken"]
    assert columns["id"]["integers"] == [str(row) for row in range(count - 1)]
    assert columns["year"]["missing"] == [str(row) for row in range(0, count - 1, 7)]
    assert columns["text"]["missing"] == [str(row) for row in range(0, count - 1, 5)]
    assert columns["text"]["texts"] == [text or "" for text in texts[:-1]]
    assert columns["vector"]["tensor"]["shape"] == [str(count - 1), "2"]
    assert columns["vector"]["tensor"]["floats"] == vectors[:-1].ravel().tolist()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ('{"input": {"floats": [1]}, "topk": 1}', "topk"),
        ('{"input": {"flaots": [1]}}', "flaots"),
        ('{"input": {"floats": [1]}, "op": "OP_SUMM"}', "OP_SUMM"),
        ('{"input": {"floats": [[1, 2], [3, 4]]}}', '"floats" has a list within a list'),
        ('{"input": {"floats": [1, null]}}', '"floats" has null'),
        ('{"input": {"floats": [1], "floats": [2]}}', '"floats" comes twice'),
        ('{"where": {"column": "a", "eq": {"text": ":"}, "column": "b"}}', '"column" comes twice'),
        ("{'input': {}}", "single quotes"),
        ('{"input": {"floats": [1, 2', "not the JSON"),
        ('{"input": {"floats": [1]}} {}', "not the JSON"),
        ("[]", "not the JSON"),
        (b'{"\xff\\"\n": 1}', "not the JSON"),
        ('{"input":' + '{"take":' * 100_000, "more than 100"),
        ("", "input"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_bad_json_is_refused_with_its_cause(web, body, said):
    reply = web.call("Reduce", body)
    assert reply.error == (400, "invalid_argument")
    assert said in reply.message


@pytest.mark.parametrize(
    ("method", "headers", "error", "said"),
    [
        ("Reduce", {}, (415, "invalid_argument"), "Content-Type: application/json"),
        ("/Reduce", JSON, (404, "unimplemented"), "/vecreduce.v1."),
        ("Stream", JSON, (501, "unimplemented"), "gRPC"),
        ("Reduce", JSON | {"Content-Encoding": "gzip"}, (501, "unimplemented"), "identity"),
        (
            "Reduce",
            JSON | {"Connect-Protocol-Version": "2"},
            (400, "invalid_argument"),
            "must be 1",
        ),
        ("Reduce", JSON | {"Connect-Timeout-Ms": "5s"}, (400, "invalid_argument"), "milliseconds"),
        ("Reduce", JSON | {"Connect-Timeout-Ms": "0"}, (504, "deadline_exceeded"), "deadline"),
    ],
)
def test_a_bad_head_says_what_to_change(web, method, headers, error, said):
    reply = web.call(method, SUM, headers)
    assert reply.error == error
    assert said in reply.message


def test_errors_of_calls_have_connects_codes_and_reach_the_metrics(web):
    before = web.ended("Get", "NotFound")
    reply = web.call("Get", {"name": "absent"})
    assert reply.error == (404, "not_found")
    assert '"absent"' in reply.message
    assert web.ended("Get", "NotFound") == before + 1
    assert web.call("GetInfo", verb="GET").headers["Allow"] == "POST"


@pytest.mark.parametrize(
    ("verb", "headers", "status"),
    [
        ("POST", {"Content-Type": "text/plain"}, 415),
        ("POST", {"Content-Type": "text/plain; application/json"}, 415),
        ("POST", {"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ("POST", {"Content-Type": "multipart/form-data"}, 415),
        ("POST", JSON | {"Origin": "https://page.example"}, 403),
        ("POST", JSON | {"Origin": "null"}, 403),
        ("POST", JSON | {"Origin": "http://localhost:3000"}, 403),
        (
            "OPTIONS",
            {"Origin": "https://page.example", "Access-Control-Request-Method": "POST"},
            403,
        ),
        ("POST", JSON | {"Origin": "http://printer.local", "Host": "printer.local"}, 403),
        ("POST", JSON | {"Host": "page.example:8080", "X-Forwarded-For": "127.0.0.1"}, 403),
        ("POST", JSON | {"Host": "127.0.0.1.page.example"}, 403),
        ("POST", JSON | {"Host": "localhost.page.example."}, 403),
    ],
)
def test_what_a_web_page_can_send_has_no_effect(web, verb, headers, status):
    reply = web.call("Put", {"name": "from-page", "rows": SUM["input"]}, headers, verb)
    assert reply.status == status
    assert not [name for name in reply.headers if name.lower().startswith("access-control")]
    assert web.call("List", {"names": ["from-page"]}).json == {}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "localhost:8080"},
        {"Host": "[::1]:8080"},
        {"Host": "vecreduce"},
        {"Host": "vecreduce.search.svc"},
        {"Host": "vecreduce.search.svc.cluster.local.:8080"},
        {"Host": "search.example", "Via": "1.1 proxy"},
    ],
)
def test_programs_and_proxies_may_name_the_host(web, headers):
    assert web.call("GetInfo", headers=JSON | headers).json["version"]


def test_a_long_body_is_refused_unread(web):
    for method in ("Reduce", "/nothing"):
        with web.begin(method, 1 << 40) as connection:
            assert read_reply(connection).status == (429 if method == "Reduce" else 404)
    reply = web.call("Reduce", [b" " * (1 << 20)] * 7)
    assert reply.error == (429, "resource_exhausted")
    assert "--max_message_bytes" in reply.message


def test_the_memory_of_json_counts_in_admission():
    with HttpServer("--max_queue_bytes=1MiB") as server:
        reply = server.call("Reduce", '{"input": {"ints": [' + "1," * 50_000 + "1]}}")
        assert reply.error == (429, "resource_exhausted")
        assert "--max_queue_bytes" in reply.message

        with server.begin("Reduce", 10_000_000) as slow:
            wait_until(lambda: server.calls("Reduce") == 2)
            assert server.metric("vecreduce_queue_bytes") < 20_000
            slow.sendall(b" " * 300_000)
            wait_until(lambda: server.metric("vecreduce_queue_bytes") > 300_000)
            reply = server.call("Reduce", b" " * 600_000)
            assert reply.error == (503, "unavailable")
            assert reply.headers["Retry-After"]
        wait_until(lambda: server.metric("vecreduce_queue_bytes") == 0)


def test_tokens_give_rights_and_namespaces(tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("reader read\nwriter write\nother write namespace=other\n")
    put = {"name": "mine", "rows": SUM["input"]}
    with HttpServer(f"--token_file={tokens}") as server:

        def call(token, method, body):
            headers = {"Authorization": f"Bearer {token}", "Host": "search.example"}
            return server.call(method, body, JSON | headers)

        assert server.call("Put", b" " * (4 << 20)).error == (401, "unauthenticated")
        with server.begin("Put", 100, "Expect: 100-continue") as connection:
            assert connection.recv(12) == b"HTTP/1.1 401"
        assert call("wrong", "Put", put).headers["WWW-Authenticate"] == "Bearer"
        assert call("reader", "Put", put).error == (403, "permission_denied")
        assert call("writer", "Put", put).status == 200
        assert call("reader", "Get", {"name": "mine"}).json["rows"]["floats"] == [1, 2]
        assert call("other", "Get", {"name": "mine"}).status == 404
        assert server.metric("vecreduce_rejected_total", reason="unauthenticated") == 3


def test_calls_share_a_batch_and_leave_it_when_unwanted():
    with HttpServer("--max_batch_delay=1h", "--max_batch_requests=24") as server:
        late = server.call("Reduce", SUM, JSON | {"Connect-Timeout-Ms": "50"})
        assert late.error == (504, "deadline_exceeded")

        body = json.dumps(SUM).encode()
        with server.begin("Reduce", len(body)) as connection:
            connection.sendall(body)
            wait_until(lambda: server.calls("Reduce") == 2)
        wait_until(lambda: server.ended("Reduce", "Canceled") == 1)

        def double(number):
            return server.call("Reduce", {"input": {"floats": [number, number]}}).json["values"]

        with ThreadPoolExecutor(24) as pool:
            sums = [values["floats"][0] for values in pool.map(double, range(24))]
        assert sums == list(range(0, 48, 2))
