"""What writes accept, refuse and answer."""

import math
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from table_calls import Calls, integers, numbers, refused, texts, vectors
from table_model import rows_of

import vecreduce
from postgres import STORAGES, storage_flag
from support import Server
from vecreduce.v1 import table_pb2 as pb

A = texts("a")


@pytest.fixture(scope="module", params=STORAGES)
def server(request, tmp_path_factory):
    with Server(storage_flag(request.param, tmp_path_factory.mktemp("data"))) as started:
        yield started


@pytest.fixture
def call(server):
    with Calls(server) as calls:
        yield calls


@pytest.fixture
def t(server):
    with vecreduce.Client(server.address) as client:
        yield client.table("t")
        for info in client.tables():
            client.table(info.name).drop()


def types(table):
    return {name: column.type for name, column in table.info().columns.items()}


def test_the_last_row_of_an_id_counts_across_blocks_with_different_columns(call, t):
    call(
        "Upsert",
        {"columns": {"id": texts("", "a"), "y": numbers(0.5, 1.5)}},
        {},
        table="t",
        columns={"id": texts("a", "b", "b"), "x": integers(1, 2, 3)},
    )
    assert rows_of(t.get()) == [{"id": "b", "x": 3}, {"id": "", "y": 0.5}, {"id": "a", "y": 1.5}]


def test_an_update_applies_its_rows_in_turn_and_may_add_a_column(call, t):
    t.upsert({"id": ["a", "b"], "x": [1, 2], "y": [3, 4], "z": [5, 6]})
    later = {"columns": {"id": A, "new": texts("n"), "y": {"missing": [0]}}}
    call("Update", later, table="t", columns={"id": A, "x": integers(7), "y": integers(8)})
    assert rows_of(t.get()) == [
        {"id": "b", "x": 2, "y": 4, "z": 6},
        {"id": "a", "new": "n", "x": 7, "z": 5},
    ]


def test_a_refused_write_changes_nothing(call, t):
    before = t.upsert({"id": ["a"], "x": [1]})
    with refused("NOT_FOUND", '"zz"'):
        call("Update", table="t", columns={"id": texts("a", "zz"), "new": integers(1, 2)})
    with refused("ALREADY_EXISTS", '"a"'):
        call("Upsert", table="t", only_new=True, columns={"id": texts("b", "a")})
    with refused("INVALID_ARGUMENT", '"x"', '"c"', "2.5"):
        call("Upsert", table="t", columns={"id": texts("b", "c"), "x": numbers(2, 2.5)})
    with refused("FAILED_PRECONDITION", "persist"):
        call("Upsert", table="t", persist=False, columns={"id": A})
    with refused("INVALID_ARGUMENT", "later message"):
        call("Upsert", {"table": "other"}, table="t", columns={"id": A})
    assert t.info() == before
    t.upsert({"id": ["c"], "x": [3]})
    assert rows_of(t.get(["a", "b", "c"])) == [{"id": "a", "x": 1}, {"id": "c", "x": 3}]


def test_the_first_value_settles_the_type_of_a_column(call, t):
    assert call("Upsert", table="t").info.rows == 0
    assert t.count() == t.delete([1]) == len(t.get([1])["id"]) == 0
    nothing = {"missing": [0]}
    first = {"id": integers(1), "a": nothing, "b": nothing, "c": numbers(math.nan)}
    call("Upsert", table="t", columns=first | {"tags": {"text_lists": [{}]}})
    assert t.count({"a": {"$gt": 5}}) == 0
    t.upsert({"id": [2], "a": [7], "b": [[1.0, 2.0]], "c": ["text"], "tags": [None]})
    wanted = {"id": "integer", "a": "integer", "b": "vector", "c": "text", "tags": "text_list"}
    assert types(t) == wanted
    assert rows_of(t.get()) == [{"id": 1, "tags": []}, {"id": 2, "a": 7, "b": [1, 2], "c": "text"}]
    with refused("INVALID_ARGUMENT", '"a"', "id 3"):
        call("Upsert", table="t", columns={"id": integers(3), "a": texts("x")})


def test_an_upsert_without_rows_declares_columns(call, t):
    half = {"tensor": {"shape": [0, 1], "dtype": "DATA_TYPE_FLOAT16"}}
    call("Upsert", table="t", columns={"id": {}, "v": half, "n": {"type": "COLUMN_TYPE_NUMBER"}})
    call("Upsert", table="t", columns={"id": A, "v": vectors([0.1]), "n": integers(1)})
    assert t.info().columns["v"] == vecreduce.ColumnInfo("vector", "float16", 1)
    assert types(t)["n"] == "number"
    assert rows_of(t.get()) == [{"id": "a", "n": 1, "v": [float(np.float16(0.1))]}]


def test_a_declared_integer_stays_one_if_its_first_values_are_whole(call, t):
    declared = {"type": "COLUMN_TYPE_INTEGER"}
    call("Upsert", table="t", columns={"id": {}, "whole": declared, "half": declared})
    later = {"columns": {"id": texts("b"), "whole": numbers(3), "half": numbers(0.5)}}
    call("Upsert", later, table="t", columns={"id": A, "whole": numbers(2), "half": numbers(2)})
    assert types(t) == {"id": "text", "whole": "integer", "half": "number"}
    assert rows_of(t.get()) == [
        {"id": "a", "whole": 2, "half": 2},
        {"id": "b", "whole": 3, "half": 0.5},
    ]


def test_integers_and_numbers_convert_where_that_is_exact(call, t):
    later = {"columns": {"id": numbers(2), "n": numbers(0.5), "i": integers(2**62 + 1)}}
    call("Upsert", later, table="t", columns={"id": integers(1), "n": integers(2**53)})
    call("Upsert", table="t", columns={"id": integers(3, 4), "i": numbers(-3, math.nan)})
    assert types(t) == {"id": "integer", "n": "number", "i": "integer"}
    assert [*t.get()["i"]] == [None, 2**62 + 1, -3, None]
    assert t.count({"n": {"$exists": True}}) == 2


@pytest.mark.parametrize(
    ("name", "column", "words"),
    [
        ("n", integers(2**53 + 1), "9007199254740993"),
        ("n", integers(2**63 - 1), "9223372036854775807"),
        ("i", numbers(2.0**63), "number"),
        ("i", numbers(math.inf), "inf"),
        ("i", {"booleans": [True]}, "booleans"),
        ("i", texts("1"), "text"),
        ("i", vectors([1]), "width 1"),
        ("v", vectors([1, 2, 3]), "width 3"),
        ("v", vectors([1, 2], dtype="INT8"), "INT8"),
        ("v", vectors([1, 70_000]), "too large"),
        ("s", {"text_lists": [{"texts": ["x"]}]}, "lists"),
        ("s", texts("x" * (2**20 + 1)), "1048576"),
        ("new", {"text_lists": [{"texts": [""] * 65_537}]}, "65536"),
        ("new", {"timestamps": [{"seconds": 2**40}]}, "9999"),
        ("new", {"tensor": {"ints": [2]}, "type": "COLUMN_TYPE_BOOLEAN"}, "0 and 1"),
    ],
)
def test_a_refused_value_is_named_by_its_column_and_id(call, t, name, column, words):
    half = np.ones((1, 2), np.float16)
    before = t.upsert({"id": ["a"], "n": [0.5], "i": [1], "v": half, "s": ["x"]})
    with refused("INVALID_ARGUMENT", f'"{name}"', '"b7"', words):
        call("Upsert", table="t", columns={"id": texts("b7"), name: column})
    assert t.info() == before


WIDE = {"tensor": {"shape": [0, 2**20], "dtype": "DATA_TYPE_FLOAT64"}}


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"x": A}, '"id" is missing'),
        ({"id": texts("a", "b") | {"missing": [1]}}, "position 1"),
        ({"id": texts("x" * 1025)}, "1024"),
        ({"id": numbers(1.5)}, "1.5"),
        ({"id": {"booleans": [True]}}, "text or integers"),
        ({"id": A, "x": integers(1, 2)}, "2 values"),
        ({"id": A, "x": {}}, "0 values"),
        ({"id": A, "x": integers(1) | A}, "two kinds"),
        ({"id": A, "x": integers(1) | {"missing": [1]}}, "missing"),
        ({"id": A, "x": A | {"type": "COLUMN_TYPE_INTEGER"}}, "its type is"),
        ({"id": A, "x": {"tensor": {"name": "other"}}}, "resident"),
        ({"id": A, "x": {"tensor": {"shape": [1, 0]}}}, "width"),
        ({"id": A, "x": {"tensor": {"shape": [1, 1, 1], "floats": [1]}}}, "[rows, width]"),
        ({"id": {}, "x": {"tensor": {"shape": [0, 2**20 + 1]}}}, "1048576"),
        ({"id": {}, "x": WIDE, "y": WIDE}, "16777216"),
        ({"id": A} | {str(i): texts("x" * 2**20) for i in range(16)}, "16777216"),
        ({"id": A, "": A}, "column name"),
        ({"id": A, "x" * 129: A}, "128"),
        ({"id": A} | {str(i): A for i in range(1024)}, "1024"),
    ],
)
def test_a_malformed_upsert_makes_no_table(call, t, columns, words):
    with refused("INVALID_ARGUMENT", words):
        call("Upsert", table="t", columns=columns)
    assert not call("ListTables").tables


def test_an_unknown_type_is_refused(call, t):
    with refused("UNIMPLEMENTED", "99"):
        call("Upsert", table="t", columns={"id": A, "x": {"missing": [0], "type": 99}})


def test_misspelt_names_and_wrong_ids_are_errors(call, t):
    t.upsert({"id": ["a"], "x": [1]})
    for method in ("Update", "GetRows", "CountRows", "DropTable"):
        with refused("NOT_FOUND", '"tt"'):
            call(method, table="tt")
    for method in ("GetRows", "DeleteRows"):
        with refused("INVALID_ARGUMENT", "are text"):
            call(method, table="t", ids=integers(1))
    for where in ({}, {"where": {}}):
        with refused("INVALID_ARGUMENT", "needs ids"):
            call("DeleteRows", table="t", **where)
    assert call("DeleteRows", table="t", ids={}).deleted == 0
    for misspelt in (lambda: t.get(columns=["y"]), lambda: t.delete([], where={"y": 1})):
        with pytest.raises(vecreduce.Error, match='"y"'):
            misspelt()
    assert t.count() == 1


def test_lists_carry_every_type_both_ways(call, t):
    columns = {
        "id": texts("a", "b") | {"type": "COLUMN_TYPE_TEXT"},
        "b": {"booleans": [False, True], "missing": [0], "type": "COLUMN_TYPE_BOOLEAN"},
        "i": integers(-(2**63), 0) | {"missing": [1], "type": "COLUMN_TYPE_INTEGER"},
        "l": {"text_lists": [{"texts": ["", "é" * 99]}, {}], "type": "COLUMN_TYPE_TEXT_LIST"},
        "n": numbers(-math.inf, 0.1) | {"type": "COLUMN_TYPE_NUMBER"},
        "t": {"timestamps": [{"seconds": -1, "nanos": 1000}, {}], "type": "COLUMN_TYPE_TIMESTAMP"},
        "v": vectors([1, -2], [3, 4], dtype="INT8") | {"type": "COLUMN_TYPE_VECTOR"},
    }
    call("Upsert", table="t", columns=columns)
    assert call("GetRows", table="t").columns == pb.GetRowsResponse(columns=columns).columns


def test_a_stream_goes_to_the_table_that_has_the_name_when_it_ends(call, t):
    t.upsert({"id": ["old"], "v": np.ones((1, 1), np.float16)})
    requests = queue.Queue()
    replies = call.stream("Upsert", iter(requests.get, None))
    requests.put({"table": "t", "columns": {"id": A, "v": vectors([2049])}})
    assert t.count() == 1
    t.drop()
    t.upsert({"id": ["new"], "v": np.ones((1, 1), np.float32)})
    requests.put(None)
    assert next(replies).info.rows == 2
    assert rows_of(t.get()) == [{"id": "new", "v": [1]}, {"id": "a", "v": [2049]}]


def test_a_download_reads_one_version_in_blocks(call, t):
    rows = {"id": np.arange(40), "text": [f"{i:400000}" for i in range(40)]}
    version = t.upsert(rows).version
    replies = call.stream("GetRows", [{"table": "t"}])
    blocks = [next(replies)]
    t.drop()
    blocks += replies
    assert [text for block in blocks for text in block.columns["text"].texts] == rows["text"]
    assert {block.version for block in blocks} == {version}


def test_pages_go_on_after_writes_but_not_in_another_table(t):
    t.upsert({"id": [1, 2, 3, 4, 5]})
    by_ids = t.get([5, 9, 3, 1], limit=2)
    assert [*t.get([5, 9, 3, 1], limit=2, page_token=by_ids.next_page_token)["id"]] == [1]
    assert t.get(limit=5).next_page_token is None
    token = t.get(limit=2).next_page_token
    t.delete([1, 2, 4])
    assert [*t.get(page_token=token)["id"]] == [3, 5]
    with pytest.raises(vecreduce.InvalidArgumentError, match="page_token"):
        t.get([1], page_token=token)
    t.drop()
    t.upsert({"id": [1, 2, 3]})
    with pytest.raises(vecreduce.NotFoundError, match="page_token"):
        t.get(page_token=token)


def test_writes_that_commit_together_each_get_their_own_outcome(call, t):
    t.upsert({"id": [-1], "x": [0]})

    def write(i):
        columns = {"id": integers(i), "x": numbers(i + (0.5 if i % 10 == 3 else 0))}
        if i % 10 != 3:
            return call("Upsert", table="t", columns=columns, write_id=f"together{i}").info
        with refused("INVALID_ARGUMENT", f"id {i} "):
            call("Upsert", table="t", columns=columns)
        return None

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(write, [i // 2 for i in range(300)]))
    assert answers[::2] == answers[1::2]
    held = t.get()
    good = {i: i for i in range(150) if i % 10 != 3}
    assert dict(zip(held["id"], held["x"], strict=True)) == {-1: 0} | good
