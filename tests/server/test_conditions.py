"""Which rows a condition matches, and which conditions are refused."""

import grpc
import numpy as np
import pytest
from sample_table import WIDTH, Sample, call, random_condition

import vecreduce
from support import Server
from vecreduce.v1 import reduction_pb2 as pb

INVALID, TOO_LARGE = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED
RECENT = {"column": "year", "gte": {"integer": 2020}}


@pytest.fixture(scope="module")
def served():
    with Server("--in_memory") as server, vecreduce.Client(server.address) as client:
        yield server, client, Sample(client, "sample", 1100)


def count(server, where):
    years = {"table": "sample", "column": "year"}
    return call(server, pb.ReduceRequest(input=years, op="OP_COUNT", where=where)).values.ints[0]


def test_random_conditions_match_the_rows_that_python_finds(served):
    _, client, sample = served
    rng = np.random.default_rng(3)
    conditions = [random_condition(rng) for _ in range(120)]
    query, vectors = np.ones(WIDTH, np.float32), sample.table["vector"]
    with client.stream() as stream:  # so that different conditions share launches
        searches = [stream.similarity(query, vectors, threshold=-2, where=w) for w in conditions]
    sizes = set()
    for where, search in zip(conditions, searches, strict=True):
        (ids,) = sample.view(where)
        assert list(sample.table.get(where=where, columns=["id"])["id"]) == list(ids), where
        with_vector = [each for each in ids if sample.rows[each]["vector"] is not None]
        assert sorted(search.result().ids) == sorted(with_vector), where
        sizes.add(len(ids))
    assert len(sizes) > 50


@pytest.mark.parametrize(
    ("text", "microseconds"),
    [
        ("2026-03-01", 1772323200_000_000),
        ("2026-03-01T12:30:00Z", 1772368200_000_000),
        ("2026-03-01 12:30", 1772368200_000_000),
        ("2026-03-01T14:30:00+02:00", 1772368200_000_000),
        ("1969-12-31T23:59:59.999999", -1),
    ],
)
def test_text_is_read_as_a_time(served, text, microseconds):
    _, _, sample = served
    time = np.datetime64(microseconds, "us").item()
    assert sample.table.count(where={"time": text}) == len(sample.view({"time": time})[0]) > 0


def test_a_time_between_two_microseconds_equals_neither(served):
    server, _, sample = served
    between = {"timestamp": {"nanos": 500}}
    epoch = np.datetime64(0, "us").item()
    assert count(server, {"column": "time", "eq": between}) == 0
    for ours, theirs in [("gte", "$gt"), ("lt", "$lte")]:
        (ids,) = sample.view({"time": {theirs: epoch}})
        assert count(server, {"column": "time", ours: between}) == len(ids)


def test_empty_lists_match_nothing(served):
    server, _, sample = served
    assert count(server, {"any": {}}) == 0
    assert count(server, {"column": "text", "is_in": {}}) == 0
    assert count(server, {"column": "text", "not_in": {}}) == len(sample.rows)


def test_a_column_that_never_had_a_value_compares_with_any_type(served):
    _, client, _ = served
    table = client.table("blank")
    table.upsert({"id": [1, 2], "later": [None, None]})
    assert table.count(where={"later": {"$gt": 3}}) == 0
    assert table.count(where={"later": {"$ne": True}}) == 2


def test_any_of_many_items_is_one_test(served):
    _, _, sample = served
    items = [{"tags": {"$contains": item}} for item in ["z", "absent", "b"]]
    for other in ([], [{"year": 2020}], [{"$not": {"tags": {"$contains": "a"}}}]):
        where = {"$or": items * 150 + other + items * 150}
        expected = len(sample.view({"$or": items + other})[0])
        assert sample.table.count(where=where) == expected
        assert sample.table.count(where={"$not": where}) == len(sample.rows) - expected


def nested(levels):
    where = RECENT
    for _ in range(levels - 1):
        where = {"any": {"of": [where, {"column": "year", "eq": {"integer": 2026}}]}}
    return where


def test_conditions_at_the_limits_are_answered(served):
    server, _, sample = served
    recent = len(sample.view({"year": {"$gte": 2020}})[0])
    assert count(server, nested(32)) == recent
    assert count(server, {"all": {"of": [RECENT] * 1023}}) == recent
    assert count(server, {"column": "year", "is_in": {"integers": range(2020, 102_020)}}) == recent


@pytest.mark.parametrize(
    ("where", "code", "words"),
    [
        (
            {"column": "yaer", "eq": {"integer": 1}},
            INVALID,
            '"yaer", which the table "sample" lacks',
        ),
        ({"any": {"of": [RECENT, {"column": "x", "exists": False}]}}, INVALID, "lacks"),
        ({"column": "year", "eq": {"text": "2020"}}, INVALID, 'a text on the column "year"'),
        ({"column": "text", "lt": {"integer": 1}}, INVALID, 'an integer on the column "text"'),
        ({"column": "flag", "is_in": {"integers": [1]}}, INVALID, "holds booleans"),
        ({"column": "time", "gt": {"integer": 2020}}, INVALID, "holds timestamps"),
        ({"column": "time", "gt": {"text": "2026-02-30"}}, INVALID, "write a time as"),
        ({"column": "number", "ne": {"number": np.nan}}, INVALID, "NaN"),
        ({"column": "year", "eq": {}}, INVALID, "no value"),
        ({"column": "year", "is_in": {"integers": [1], "missing": [0]}}, INVALID, "`exists`"),
        ({"column": "tags", "eq": {"text": "a"}}, INVALID, "only with `contains`"),
        ({"column": "text", "contains": {"text": "a"}}, INVALID, "needs lists of text"),
        ({"column": "vector", "gt": {"number": 0}}, INVALID, "only with `exists`"),
        ({"column": "year"}, INVALID, "no comparison"),
        ({"eq": {"integer": 1}}, INVALID, "without a column"),
        ({"all": {"of": [RECENT, {}]}}, INVALID, "empty condition"),
        ({"all": {}}, INVALID, "without conditions"),
        ({"none": {}}, INVALID, "without conditions"),
        (nested(33), TOO_LARGE, "32 levels"),
        ({"all": {"of": [RECENT] * 1024}}, TOO_LARGE, "1024 conditions"),
        ({"column": "year", "not_in": {"integers": [1] * 100_001}}, TOO_LARGE, "100000 values"),
        ({"any": {"of": [{"column": "id", "gt": {"text": ""}}] * 17}}, TOO_LARGE, "16 ranges"),
        ({"all": {"of": [{"column": "tags", "contains": {"text": "a"}}] * 65}}, TOO_LARGE, "64"),
    ],
)
def test_bad_conditions_are_refused(served, where, code, words):
    with pytest.raises(grpc.RpcError) as refusal:
        count(served[0], where)
    assert refusal.value.code() == code
    assert words in refusal.value.details()


def test_nesting_too_deep_to_parse_is_refused(served):
    def enclosed(tag, contents):
        length, size = bytearray(), len(contents)
        while size >= 128:
            length.append(size & 127 | 128)
            size >>= 7
        return bytes([tag << 3 | 2, *length, size]) + contents

    where = b""
    for _ in range(10_000):
        where = enclosed(12, enclosed(1, where))
    with grpc.insecure_channel(served[0].address) as channel:
        reduce = channel.unary_unary("/vecreduce.v1.ReductionService/Reduce")
        with pytest.raises(grpc.RpcError, match="nested") as refusal:
            reduce(enclosed(14, where), timeout=60)
    assert refusal.value.code() == INVALID
