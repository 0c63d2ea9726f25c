"""Which columns are the vectors, labels and keys, and how those of two inputs are matched."""

import datetime
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


def beside_vectors(name, cells):
    rows = "".join(f'"{cell}",3,4\n' for cell in cells)
    return f"{name},x,y\n{rows}"


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, ["17", "5"]) for name in ["ID", "userId", "Order ID", "doc-id", "rownames", ""]),
        ("Unnamed: 0", ["0", "1"]),
        ("date", ["20240131", "20240201"]),
        ("Order Date", ["45322", "45323.5"]),
        ("when", ["2024-01-31", "2024-02-01T10:00:00Z"]),
        ("when", ["31.01.2024", "1.2.2024"]),
        ("when", ["2024.01.31", "2024.02.01"]),
        ("when", ["01/31/2024", "2/1/24"]),
        ("when", ["31 Jan 2024", "1-Feb-24"]),
        ("when", ["10:30", "11:45:10"]),
    ],
)
def test_ids_and_dates_are_labels(cli, name, cells):
    expected = f"{name},sum\n" + "".join(f"{cell},7\n" for cell in cells)
    assert cli("reduce", beside_vectors(name, cells))[:2] == (0, expected)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("year", [2023, 2024]),
        ("customerid", [17, 5]),
        ("label", [0, 1]),
        ("#", [1, 2]),
        ("timestamp", [1700000000.5, 1700000060.25]),
        ("when", [20240131, 20240201]),
        ("plz", ["01067", "04109"]),
        ("lfd", range(1, 10)),
    ],
)
def test_what_may_be_an_id_or_a_date_is_refused_by_name(cli, name, cells):
    text = beside_vectors(name, cells)
    status, out, err = cli("reduce --op min", text)
    assert (status, out) == (1, "")
    assert f"cannot tell whether the vectors include {name!r}" in err
    assert cli(["reduce", "--labels", name], text).out.endswith(",7\n")
    assert float(cli("reduce -c 1:3", text).out.split()[-1]) == float(cells[-1]) + 7
    assert cli("reduce --axis columns", text).out.startswith(f"{name},x,y\n")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("k,a,b\n10,0.5,10\n5,3,20\n7,1,30\n", "'k'"),
        ("a,b,Jahr\n0.5,0,2023\n0,0.5,2024\n", "'Jahr'"),
        ("a,yyyymm,b\n0.5,202401,0\n", "'yyyymm'"),
        ("phone,a,b\n5550101,3,4\n5550199,6,8\n", "'phone'"),
        ("101,0.5,0\n205,0,0.5\n", "'column 1'"),
        ("0.5,0.25,2\n0.5,0.75,0\n" * 4, "'column 3'"),
    ],
)
def test_whole_numbers_that_stand_out_are_refused_whatever_their_name(cli, text, named):
    assert f"the vectors include {named}; pass --labels" in cli("normalize", text).err
    assert cli("normalize -c 1:3", text).status == 0


@pytest.mark.parametrize(
    "text",
    [
        "100,0.5,2\n",
        "1.5,10\n3,20\n",
        "300,4\n1200,80\n" * 4,
        "0,0.5,1\n0,0.25,0\n" * 4,
        "x,y,z\n" + "100,0.5,2\n" * 8,
        "v0,v1\n" + "100,0.5\n" * 8,
    ],
)
def test_whole_numbers_that_belong_are_values(cli, text):
    last = sum(map(float, text.split()[-1].split(",")))
    assert float(cli("reduce", text).out.split()[-1]) == last


def test_every_level_of_an_index_is_a_label(cli):
    index = pd.MultiIndex.from_tuples([(9, 5), (9, 7)])
    for columns in (["x", "y"], [0, 1], [1, 0]):
        text = pd.DataFrame([[1.5, 10], [3, 20]], index, columns).to_csv()
        assert cli("reduce", text).out == ",,sum\n9,5,11.5\n9,7,23\n"


@pytest.mark.parametrize(("name", "cell"), [("time", 1.5), ("paid", 2), ("sales to date", 2)])
def test_measures_with_such_names_are_values(cli, name, cell):
    assert cli("reduce", beside_vectors(name, [cell])) == (0, f"sum\n{cell + 7}\n", "")


def test_a_column_beside_numbered_ones_is_refused_by_name(cli):
    assert "--labels price if not" in cli("reduce", "v0,v1,v2,price\n1,2,3,9.5\n").err


def test_a_column_of_vectors_is_not_joined_to_others(cli):
    frame = pd.DataFrame({"tokens": [120], "embedding": [[3.0, 4.0]]})
    frame.to_parquet("named.parquet")
    status, out, err = cli("reduce named.parquet")
    assert (status, out) == (0, "sum\n7\n")
    assert "without 'tokens'" in err
    frame.rename(columns={"embedding": "v"}).to_parquet("a.parquet")
    assert "which of 'tokens', 'v' are the vectors" in cli("reduce a.parquet").err
    assert cli("reduce a.parquet -c v").out == "sum\n7\n"
    assert cli("reduce a.parquet -c tokens,v").out == "sum\n127\n"
    assert cli("reduce a.parquet --axis columns").out == "tokens,v_0,v_1\n120,3,4\n"
    np.save("query.npy", [1.0, 1.0])
    assert cli("similarity query.npy a.parquet -c v --metric dot").out == "0\n7\n"


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ([2**53 + 1, 2**53], ["9007199254740992", "9007199254740993"]),
        ([10.0, 9.5], ["9.5", "10"]),
        ([True, False], ["False", "True"]),
        (["7", "007"], ["007", "7"]),
        (pd.Categorical(["b", "a"]), ["a", "b"]),
        (pd.array([None, 7], "Int64"), ["7", ""]),
        ([datetime.date(2024, 2, 1), datetime.date(2024, 1, 31)], ["2024-01-31", "2024-02-01"]),
        (pd.to_datetime([1, 0]), ["1970-01-01 00:00:00", "1970-01-01 00:00:00.000000001"]),
    ],
)
def test_keys_of_any_type(cli, keys, shown):
    frame = pd.DataFrame({"key": keys}).take([0, 1, 0]).assign(v=[1, 10, 100])
    frame.to_parquet("all.parquet", index=False)
    frame[["key"]].to_parquet("keys.parquet", index=False)
    expected = f"key,v\n{shown[0]},10\n{shown[1]},101\n"
    assert cli("reduce-by-key all.parquet -k key").out == expected
    assert cli("reduce-by-key --keys-from keys.parquet", "v\n1\n10\n100\n").out == expected


def test_keys_keep_their_spelling(cli):
    text = "k,v\nred,1\nRed,2\n\u00e9,4\ne\u0301,8\n,16\n red ,32\n"
    status, out, err = cli("reduce-by-key", text)
    assert (status, out) == (0, "k,v\n,16\nRed,2\nred,33\n\u00e9,12\n")
    assert "'Red' and 'red' differ" in err
    mixed = '[{"k": "a", "v": 1}, {"k": 10, "v": 2}, {"k": 9, "v": 4}]'
    assert cli("reduce-by-key -k k", mixed).out == "k,v\n9,4\n10,2\na,1\n"


@pytest.mark.parametrize("header", ["", "code\n"])
def test_files_of_keys_and_labels(cli, header):
    Path("list.txt").write_text(f"{header}007\n7\nNew York, NY\n")
    grouped = cli("reduce-by-key --keys-from list.txt", "1\n10\n100\n")
    assert grouped.out == '007,1\n7,10\n"New York, NY",100\n'
    np.save("corpus.npy", np.eye(3))
    found = cli("similarity - corpus.npy -k 1 --corpus-labels list.txt", "1,0,0\n")
    assert found.out.endswith("0,1,0,007,1\n")
    assert "but the input has 1" in cli("reduce-by-key --keys-from list.txt", "1\n").err


def test_rows_that_are_added_are_matched_by_name(cli):
    cli("put docs", "x,y\n1,2\n")
    cli("put docs --append", "Y,X\n4,3\n0,0\n")
    cli("put docs --at-rows 2", "y,x\n6,5\n")
    cli("put more", "y,x\n8,7\n")
    cli("put docs @more --append")
    cli("put docs @more --append --by-position")
    cli("put docs --append --by-position", "y,x\n9,10\n")
    assert "differ in the columns 'y', 'z'" in cli("put docs --append", "x,z\n0,0\n").err
    assert cli("get docs --header").out == "x,y\n1,2\n3,4\n5,6\n7,8\n8,7\n9,10\n"


def test_numbered_names_are_matched_only_in_their_order(cli):
    cli("put docs", "x1,x2\n1,2\n")
    for header in ("y2,y1", "a,b", "1,0"):
        assert "differ in the columns" in cli("put docs --append --header", f"{header}\n0,0\n").err
    cli("put docs --append", "y1,y2\n3,4\n")
    assert cli("get docs").out == "1,2\n3,4\n"
    cli("put bare", "1,2\n")
    cli("put bare --append", ",1,0\n0,4,3\n")
    assert cli("get bare").out == "1,2\n3,4\n"


def test_a_stored_result_has_the_names_of_its_file(cli, client):
    cli("put docs", "x,y\n1,2\n")
    for name, lifetime in {"docs": r"true,\d+,", "new": r"false,\d+,600"}.items():
        described = cli(f"normalize --store {name}", "y,x\n0,2\n").out
        assert re.search(rf",{lifetime}\n$", described)
        assert cli(f"get {name} --header").out == "y,x\n0,1\n"
        assert re.search(rf",{lifetime}\n$", cli(f"normalize @{name} --store {name}").out)


@pytest.mark.parametrize("queries", ["queries.csv", "@queries"])
@pytest.mark.parametrize("corpus", ["corpus.csv", "@corpus"])
def test_queries_are_matched_by_name(cli, queries, corpus):
    def search(text, options=""):
        for name, content in {"queries": text, "corpus": "x,y\n1,10\n"}.items():
            Path(f"{name}.csv").write_text(content)
            cli(f"put {name} {name}.csv")
        return cli(f"similarity {queries} {corpus} --metric dot {options}")

    assert search("y,x\n2,3\n").out.split()[-1] == "23"
    assert search("y,x\n2,3\n", "--by-position").out.split()[-1] == "32"
    assert search("2,3\n").out.split()[-1] == "32"
    assert "differ in the columns 'y', 'z'" in search("x,z\n2,3\n").err
    assert "differ in the columns" in search("a,b\n2,3\n").err
