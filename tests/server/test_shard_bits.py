"""Three shards answer with the bits of one server that was sent the same writes."""

import itertools

import numpy as np
import pytest
from sharding import Door, Shards, column, vectors

import vecreduce
from postgres import shared
from support import Server

TEXTS = ["", "a", "ab", "B", "é", "z", "日本"]
CONDITIONS = [
    {},
    {},
    {"column": "tenant", "eq": {"text": "ab"}},
    {"column": "year", "gte": {"integer": 2}},
    {"column": "tags", "contains": {"text": "z"}},
    {"column": "price", "exists": False},
    {"column": "tenant", "eq": {"text": "nobody"}},
    {"none": {"of": [{"column": "flag", "eq": {"boolean": True}}]}},
]
COLUMNS = ["tenant", "year", "price", "tags", "flag", "seen", "vector"]


class Pair:
    """Sends each call to the whole server and to the next shard, and compares."""

    def __init__(self, whole, shards):
        self.whole, self.shards = whole, shards
        self._turns = itertools.cycle(shards)

    def same(self, method, request):
        expected = self.whole.outcome(method, request)
        assert next(self._turns).outcome(method, request) == expected, (method, request)
        return expected

    def ok(self, method, request):
        assert isinstance(outcome := self.same(method, request), list), (outcome, request)


@pytest.fixture(scope="module")
def pair():
    postgres = shared()
    with Server() as whole, Shards(postgres.url(postgres.create()), 3) as shards:
        yield Pair(Door(whole.address), [shards.door(index) for index in range(3)])


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def some(rng, choices):
    return [choice for choice in choices if rng.random() < 0.4]


def ids_of(numbers, texts):
    return (
        {"texts": [f"r{n}" for n in numbers]} if texts else {"integers": [int(n) for n in numbers]}
    )


def hard_numbers(rng, shape, largest):
    """Their sums depend on the order of adding, and often cancel."""
    scales = rng.choice([1, 1e-9, largest, largest**0.5], shape, p=[0.6, 0.1, 0.15, 0.15])
    return scales * rng.choice([-1, 1, -1.1, 1.1, 0.3], shape)


def random_columns(rng, count):
    def gaps():
        return np.flatnonzero(rng.random(count) < 0.15).tolist()

    wide = hard_numbers(rng, (count, 3), 1e30).astype(np.float32)
    wide[:, 2] = rng.choice(
        [np.nan, np.inf, -np.inf, -0.0, 0, 1], count, p=[0.02] * 3 + [0.3, 0.3, 0.34]
    )
    return {
        # So few different vectors that most scores tie.
        "vector": vectors(rng.integers(-1, 2, (count, 4)).astype(np.float16)),
        "precise": vectors(rng.standard_normal((count, 4))),
        "wide": vectors(wide),
        "tenant": {"texts": rng.choice(TEXTS, count).tolist(), "missing": gaps()},
        "year": {"integers": rng.integers(-3, 5, count).tolist()},
        "slot": {"integers": rng.integers(0, 6, count).tolist()},
        "large": {"integers": rng.integers(-(2**55), 2**55, count).tolist()},
        "price": {"numbers": hard_numbers(rng, count, 1e300).tolist(), "missing": gaps()},
        "weight": {"numbers": rng.choice([0, 0.1, 3, 1e-200], count).tolist()},
        "flag": {"booleans": (rng.random(count) < 0.5).tolist()},
        "seen": {"timestamps": [f"19{y}-01-01T00:00:00Z" for y in rng.integers(68, 73, count)]},
        "tags": {"text_lists": [{"texts": some(rng, TEXTS)} for _ in range(count)]},
    }


def random_write(rng, table, texts, rows):
    kind = pick(rng, ["upsert", "upsert", "new", "update", "ids", "where"])
    numbers = rng.integers(0, rows, rng.integers(1, 3 if kind in ("new", "update") else rows // 2))
    columns = {"id": ids_of(numbers, texts)} | random_columns(rng, len(numbers))
    if kind in ("upsert", "new"):
        return "Upsert", {"table": table, "columns": columns, "only_new": kind == "new"}
    if kind == "update":
        return "Update", {
            "table": table,
            "columns": {n: columns[n] for n in ["id", "year", "tags"]},
        }
    if kind == "ids":
        return "DeleteRows", {"table": table, "ids": columns["id"], "where": pick(rng, CONDITIONS)}
    return "DeleteRows", {"table": table, "where": pick(rng, CONDITIONS[2:])}


def random_search(rng, table):
    queries = rng.integers(-2, 3, pick(rng, [(4,), (1, 4), (5, 4)]))
    request = {
        "queries": {"shape": list(queries.shape), "floats": queries.ravel().tolist()},
        "corpus": column(pick(rng, ["vector", "vector", "precise"]), table),
        "metric": int(rng.integers(1, 5)),
        "columns": some(rng, [*COLUMNS, "id"]),
    }
    if rng.random() < 0.8:
        request["top_k"] = pick(rng, [1, 3, 10, 400])
        request["group_by"] = pick(rng, ["", "", "tenant", "year", "flag", "seen", "id"])
    if "top_k" not in request or rng.random() < 0.3:
        request["threshold"] = pick(rng, [0, 0.5, 2])
    if rng.random() < 0.2:
        request["mask"] = column("flag", table)
    return "Similarity", request


def random_groups(rng, table):
    values = pick(rng, ["price", "price", "wide", "wide", "vector", "precise", "large", "year"])
    ops = ["SUM", "MEAN", "COUNT", "COUNT_NONZERO", "VARIANCE", "STD"]
    request = {"values": column(values, table), "skip_nan": bool(rng.random() < 0.4)}
    if rng.random() < 0.3:
        request["weights"] = column(pick(rng, ["weight", "slot"]), table)
        ops = ops[:4] if values in ("large", "year") else ops
    else:
        ops += ["MIN", "MAX", "ARGMIN", "ARGMAX"]
    if chosen := some(rng, ops):
        request["ops"] = [f"OP_{op}" for op in chosen]
        request["ddof"] = int("STD" in chosen)
    else:
        request["op"] = f"OP_{pick(rng, ops)}"
    if keys := some(rng, ["tenant", "flag", "seen"]):
        request["key_columns"] = [column(key, table) for key in keys]
    else:
        key = pick(rng, ["slot", "year", "id"])
        request |= {"keys": column(key, table), "num_groups": 8 * (key == "slot")}
    return "ReduceByKey", request


def random_arg_max(rng, table):
    return "ArgMax", {
        "input": column(pick(rng, ["price", "year", "seen", "wide", "vector"]), table),
        "along": {"axis": 0},
        "k": pick(rng, [0, 1, 4, 300]),
        "smallest": bool(rng.random() < 0.5),
        "skip_nan": bool(rng.random() < 0.5),
    }


@pytest.mark.parametrize(("seed", "rows"), [(1, 6), (2, 60), (3, 300), (4, 300)])
def test_random_writes_and_questions(pair, seed, rows):
    rng, table, texts = np.random.default_rng(seed), f"random{seed}", seed % 2 == 1
    first = {"id": ids_of(range(rows // 3), texts)} | random_columns(rng, rows // 3)
    pair.ok("Upsert", {"table": table, "columns": first})
    for _ in range(8):
        for make in [random_search, random_groups, random_groups, random_arg_max] * 4:
            method, request = make(rng, table)
            request |= {"where": pick(rng, CONDITIONS), "output": {"raw": bool(rng.random() < 0.5)}}
            pair.ok(method, request)
        where = {"table": table, "where": pick(rng, CONDITIONS)}
        pair.ok("CountRows", where)
        pair.ok("GetRows", where | {"columns": some(rng, COLUMNS), "limit": pick(rng, [0, 1, 7])})
        pair.ok("GetRows", where | {"ids": ids_of(rng.integers(0, rows, 9), texts), "raw": True})
        for _ in range(3):
            pair.same(*random_write(rng, table, texts, rows))
        pair.ok("GetRows", {"table": table})
        pair.ok("ListTables", {"names": [table]})
    pair.ok("DropTable", {"table": table})
    assert pair.same(*random_search(rng, table)) == "NOT_FOUND"


def test_sums_that_cancel_or_overflow_between_shards(pair):
    values = [1e300, 1, -1e300, 1e-300, 1.7e308, 1.7e308, -1.7e308, -1.7e308] * 4
    columns = {
        "id": {"integers": list(range(32))},
        "key": {"integers": [0] * 32},
        "number": {"numbers": values},
        "fits": {"integers": [2**62] * 16 + [-(2**62)] * 15 + [7]},
        "overflows": {"integers": [2**58] * 32},
    }
    pair.ok("Upsert", {"table": "sums", "columns": columns})

    def request(name):
        return {"values": column(name, "sums"), "keys": column("key", "sums")}

    assert pair.shards[0].call("ReduceByKey", request("number")).values.doubles == [4]
    assert pair.shards[1].call("ReduceByKey", request("fits")).values.ints == [2**62 + 7]
    pair.ok("ReduceByKey", request("number") | {"ops": ["OP_MEAN", "OP_STD"]})
    assert pair.same("ReduceByKey", request("overflows")) == "OUT_OF_RANGE"


def test_a_large_table(pair):
    """Each shard has enough rows to add them in a table of cells."""
    rng, count = np.random.default_rng(5), 420_000
    values = hard_numbers(rng, (count, 1), 1e12).astype(np.float32)
    rows = {"id": np.arange(count), "key": rng.integers(0, 50, count), "value": values}
    for door in pair.whole, pair.shards[0]:
        with vecreduce.Client(door.address) as client:
            client.table("large").upsert(rows)
    groups = {"values": column("value", "large"), "keys": column("key", "large")}
    for ops in [["OP_SUM"], ["OP_MEAN", "OP_MAX", "OP_STD"]]:
        pair.ok("ReduceByKey", groups | {"ops": ops})
    pair.ok("ArgMax", {"input": column("key", "large"), "k": 5})
    pair.ok("DropTable", {"table": "large"})


def test_pages_of_rows(pair):
    rng = np.random.default_rng(6)
    columns = {"id": ids_of(rng.permutation(40), True), "year": {"integers": list(range(40))}}
    pair.ok("Upsert", {"table": "pages", "columns": columns})
    years, request = [], {"table": "pages", "limit": 7}
    for door in itertools.cycle(pair.shards):
        page = door.call("GetRows", request)
        years += page.columns["year"].integers
        request["page_token"] = page.next_page_token
        if not page.next_page_token:
            break
    assert years == list(range(40))


def test_resident_queries_are_those_of_the_shard_that_is_called(pair):
    rng = np.random.default_rng(7)
    rows = {"id": ids_of(range(30), False)} | random_columns(rng, 30)
    pair.ok("Upsert", {"table": "near", "columns": rows})
    for door in pair.shards:
        queries = {"shape": [3, 4], "floats": rng.standard_normal(12).tolist()}
        for each in door, pair.whole:
            each.call("Put", {"name": "queries", "rows": queries, "persist": False})
        for view in [{}, {"take": {"ints": [2, 0]}}, {"shape": [3, 4], "column_major": True}]:
            search = {"corpus": column("precise", "near"), "top_k": 4}
            search["queries"] = {"name": "queries"} | view
            expected = pair.whole.call("Similarity", search)
            assert door.call("Similarity", search) == expected
        assert door.call("Normalize", {"input": {"name": "queries"}}).norms.shape == [3]


SEARCH = {"queries": {"floats": [1, 0, 0, 0]}, "corpus": column("vector"), "top_k": 1}
GROUPS = {"values": column("price"), "keys": column("year")}


@pytest.fixture(scope="module")
def docs(pair):
    rows = {"id": ids_of(range(9), True)} | random_columns(np.random.default_rng(8), 9)
    pair.ok("Upsert", {"table": "docs", "columns": rows})
    return pair


@pytest.mark.parametrize(
    ("method", "asked", "named"),
    [
        ("ReduceByKey", GROUPS | {"op": "OP_MEDIAN"}, "OP_MEDIAN"),
        (
            "ReduceByKey",
            GROUPS | {"ops": ["OP_SUM", "OP_QUANTILE"], "quantiles": [0.5]},
            "OP_QUANTILE",
        ),
        ("ReduceByKey", GROUPS | {"op": "OP_PRODUCT"}, "OP_PRODUCT"),
        (
            "ReduceByKey",
            GROUPS | {"op": "OP_MAX", "weights": column("year")},
            "OP_MAX with weights",
        ),
        ("ReduceByKey", GROUPS | {"weights": {"floats": [2]}}, "weights from elsewhere"),
        ("ReduceByKey", {"values": column("price"), "group_size": 2}, "without keys"),
        ("Similarity", {"queries": SEARCH["queries"], "corpus": column("vector")}, "without top_k"),
        ("Similarity", {"queries": column("vector"), "top_k": 1}, "a column as queries"),
        ("Similarity", SEARCH | {"candidates": {"ints": [0]}}, "candidates"),
        ("Similarity", SEARCH | {"mask": {"ints": [1] * 9}}, "a mask"),
        ("Similarity", SEARCH | {"mask": column("flag", "other")}, "several tables"),
        ("Similarity", SEARCH | {"output": {"store": {"scores": "kept"}}}, "output.store"),
        ("ArgMax", {"input": column("vector")}, "ArgMax along"),
        ("Normalize", {"input": column("vector")}, "Normalize"),
        ("Normalize", {"input": {"name": "any", "take": column("slot")}}, "Normalize"),
        ("Reduce", {"input": column("price")}, "Reduce"),
        ("Cluster", {"input": column("vector")}, "Cluster"),
    ],
)
def test_what_does_not_merge_is_refused_by_name(docs, method, asked, named):
    code, message = docs.shards[1].failure(method, asked)
    assert code == "FAILED_PRECONDITION"
    assert named in message
    assert "sharded" in message


@pytest.mark.parametrize(
    ("method", "asked"),
    [
        ("Similarity", SEARCH | {"top_k": 0}),
        ("Similarity", SEARCH | {"columns": ["yaer"]}),
        ("Similarity", SEARCH | {"group_by": "price"}),
        ("Similarity", SEARCH | {"queries": {"floats": [1, 2]}}),
        ("Similarity", SEARCH | {"where": {"column": "year", "eq": {"text": "x"}}}),
        ("Similarity", SEARCH | {"corpus": column("vector") | {"version": 1}}),
        ("ReduceByKey", GROUPS | {"ddof": 1}),
        ("ReduceByKey", GROUPS | {"values": column("tenant")}),
        ("ReduceByKey", GROUPS | {"keys": column("price")}),
        ("ArgMax", {"input": column("year"), "k": -1}),
        ("CountRows", {"table": "docs", "where": {"column": "yaer", "exists": True}}),
        (
            "Update",
            {"table": "docs", "columns": {"id": {"texts": ["x"]}, "year": {"integers": [1]}}},
        ),
    ],
)
def test_mistakes_fail_as_on_one_server(docs, method, asked):
    assert isinstance(docs.same(method, asked), str)
