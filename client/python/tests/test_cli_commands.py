"""Each command's output, and how it fails."""

import csv
import io
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.cluster import hierarchy

from support import PACKAGE
from vecreduce.cli import arguments, console

VECTORS = "name,x,y\na,0,4\nb,3,0\nc,3,1\n"
SALES = "region,units,price\nwest,1,10\neast,3,20\nwest,3,30\n"


@pytest.fixture(autouse=True)
def files(cli):
    Path("vectors.csv").write_text(VECTORS)
    Path("sales.csv").write_text(SALES)
    Path("swapped.csv").write_text("q,Y,x\nup,4,0\n")
    np.save("keys.npy", [10, 9, 10])
    np.save("queries.npy", [3.0, 0.0])
    np.save("embeddings.npy", np.eye(3, 2))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("normalize vectors.csv --norm l1", "name,x,y a,0,1 b,1,0 c,0.75,0.25"),
        ("normalize vectors.csv --norm max --axis 0", "name,x,y a,0,1 b,1,0 c,1,0.25"),
        ("normalize vectors.csv --norm l1 --norms", "name,norm a,4 b,3 c,4"),
        ("normalize vectors.csv -c y --norm max", "name,y a,1 b,0 c,0.25"),
        ("reduce vectors.csv --op max", "name,max a,4 b,3 c,3"),
        ("reduce vectors.csv --op count-nonzero --axis columns", "x,y 2,2"),
        ("reduce vectors.csv --axis all", "sum 11"),
        ("reduce vectors.csv --op var --ddof 1 -c x", "x 3"),
        ("reduce vectors.csv --op max --op mean", "name,max,mean a,4,2 b,3,1.5 c,3,2"),
        ("reduce vectors.csv --op max --op sum --axis 0", "op,x,y max,3,4 sum,6,5"),
        ("reduce vectors.csv -c x --quantiles 0.25", "x 1.5"),
        ("reduce vectors.csv --axis all --op count --quantiles 1", "count,quantile_1.0 6,4"),
        (
            "reduce vectors.csv --axis 0 --op argmax --quantiles 0.25 --quantiles 0.75",
            "op,x,y argmax,1,0 quantile_0.25,1.5,0.5 quantile_0.75,3,2.5",
        ),
        ("reduce vectors.csv -c x -c y --op max --op max", "name,max a,4 b,3 c,3"),
        (
            "reduce-by-key sales.csv -c price --op sum --op min",
            "region,price_sum,price_min east,20,20 west,40,10",
        ),
        ("reduce-by-key sales.csv", "region,units,price east,3,20 west,4,40"),
        ("reduce-by-key sales.csv -k units --counts", "units,price,count 1,10,1 3,50,2"),
        (
            "reduce-by-key sales.csv -k units,region",
            "units,region,price 1,west,10 3,east,20 3,west,30",
        ),
        ("reduce-by-key sales.csv --op mean --weights units", "region,price east,20 west,25"),
        ("reduce-by-key sales.csv --runs -c price", "region,price west,10 east,20 west,30"),
        ("reduce-by-key sales.csv --group-size 2", "units,price 4,30 3,30"),
        ("reduce-by-key sales.csv --keys-from keys.npy", "key,units,price 9,3,20 10,4,40"),
        ("argmax vectors.csv", "name,index,column,value a,1,y,4 b,0,x,3 c,0,x,3"),
        ("argmax vectors.csv --axis columns --smallest", "column,index,name,value x,0,a,0 y,1,b,0"),
        ("argmax vectors.csv --axis all -k 2", "rank,index,name,column,value 1,1,a,y,4 2,2,b,x,3"),
        ("argmax queries.npy -k 3", "1,0,3 2,1,0 3,-1,nan"),
        ("similarity vectors.csv --metric dot", "name,a,b,c a,16,0,4 b,0,9,9 c,4,9,10"),
        ("similarity swapped.csv --metric dot vectors.csv", "q,a,b,c up,16,0,4"),
        (
            "similarity queries.npy vectors.csv --metric euclidean --top-k 5",
            "query,rank,match,match_name,score 0,1,1,b,0 0,2,2,c,1 0,3,0,a,5",
        ),
        (
            "similarity vectors.csv --metric euclidean --threshold 1",
            "query,query_name,rank,match,match_name,score 1,b,1,2,c,1 2,c,1,1,b,1",
        ),
        ("similarity embeddings.npy --metric dot --pairs condensed", "0,1,0 0,2,0 1,2,0"),
        ("similarity embeddings.npy embeddings.npy --pairs row-by-row", "0,0,1 1,1,1 2,2,0"),
        ("cluster vectors.csv --clusters 2", "name,cluster a,0 b,1 c,1"),
        ("cluster vectors.csv -c y -n 2", "name,cluster a,0 b,1 c,1"),
        ("cluster keys.npy --metric euclidean --max-distance 0.5", "0 1 0"),
        (
            "cluster vectors.csv --metric euclidean --linkage complete",
            "left,right,distance,size,left_name,right_name 1,2,1,2,b,c 0,3,5,3,a,",
        ),
    ],
)
def test_output(cli, command, expected):
    assert cli(command) == (0, expected.replace(" ", "\n") + "\n", "")


def test_a_result_of_integers_is_exact_or_refused(cli):
    a, b = 123456789, 987654321
    assert cli("reduce --op product", f"{a}\n{b}\n").out == f"{a * b}\n"
    assert cli("reduce-by-key --op product", f"k,{a}\nk,{b}\n").out == f"k,{a * b}\n"
    for op in ("sum", "max"):
        assert cli(f"reduce-by-key --weights 3 --op {op}", f"k,{a},{b}\n").out == f"k,{a * b}\n"
    for text in (f"{a}\nNA\n{b}\n", f"{a}\n{b}\n{b}\n"):
        status, _, err = cli("reduce --op product --skip-nan", text)
        assert status == 1
        assert "--round" in err
        assert "e+" in cli("reduce --op product --skip-nan --round", text).out


@pytest.mark.parametrize("option", ["--store", "--columns", "--output", "--array", "--route"])
def test_an_empty_value_is_refused(cli, option):
    status, _, err = cli(["normalize", "vectors.csv", option, ""])
    assert status == 2
    assert f"{option[2:]} is empty" in err


def test_many_operators_take_one_call_and_agree_with_pandas(cli, server, rng):
    frame = pd.DataFrame({"a": rng.choice(["x", "y"], 200), "b": rng.choice([9, 10, 11], 200)})
    frame[["u", "v"]] = np.where(rng.random((200, 2)) < 0.1, np.nan, rng.normal(size=(200, 2)))
    frame.to_csv("in.csv", index=False)
    ops = {"std": "std", "count": "count", "argmax": "idxmax", "argmin": "idxmin"}
    ops |= {"median": "median", "mean": "mean"}
    options = "".join(f"--op {op} " for op in ops) + "--quantiles 0.1,0.9 --ddof 1 --skip-nan"
    before = server.calls("ReduceByKey")
    groups = pd.read_csv(io.StringIO(cli(f"reduce-by-key in.csv -k a,b {options}").out))
    assert server.calls("ReduceByKey") == before + 1
    columns = cli(f"reduce in.csv -c u,v --axis columns {options}").out
    columns = pd.read_csv(io.StringIO(columns), index_col="op")

    def expected(data):
        results = {op: data.agg(name) for op, name in ops.items()}
        return results | {f"quantile_{q}": data.quantile(q) for q in (0.1, 0.9)}

    for op, values in expected(frame.groupby(["a", "b"])).items():
        assert list(zip(groups.a, groups.b, strict=True)) == list(values.index)
        assert_allclose(groups[[f"u_{op}", f"v_{op}"]], values, rtol=1e-12)
    for op, values in expected(frame[["u", "v"]]).items():
        assert_allclose(columns.loc[op], values, rtol=1e-12)


def test_a_sum_past_int64_is_refused_or_rounded_on_request(cli):
    times = "1700000000000000001\n" * 6
    status, _, err = cli("reduce", times)
    assert status == 1
    assert "--round" in err
    assert cli("reduce --round", times).out == "1.02e+19\n"


def test_resident_tensors(cli):
    assert cli("put docs --dtype float16 vectors.csv").status == 0
    found = cli("similarity queries.npy @docs -k 1 --corpus-labels vectors.csv")
    assert found.out == "query,rank,match,match_name,score\n0,1,1,b,1\n"
    cli("put docs --append --if-rows 3", "5,6\n")
    cli("put docs --at-rows 0", "7,8\n")
    assert cli("get docs --take 3,0").out == "5,6\n7,8\n"
    assert (
        "has 3 rows, but the corpus has 4"
        in cli("similarity @docs --corpus-labels vectors.csv").err
    )
    cli("normalize @docs --store unit")
    assert cli("get unit --take 1").out == "1,0\n"
    assert cli("delete docs absent") == (0, "", "vecreduce: note: the server had no 'absent'\n")
    assert re.fullmatch(
        r"name,dtype,shape,size_bytes,persistent,version,ttl_seconds\n"
        r"unit,float16,4x2,16,false,[1-9]\d*,600\n",
        cli("list").out,
    )
    assert "\nmax_k,65536\n" in cli("info").out


@pytest.mark.parametrize(
    ("options", "persistent", "ttl"),
    [
        ("", "true", ""),
        ("--persist", "true", ""),
        ("--no-persist", "false", ""),
        ("--ttl 2m", "false", "120"),
    ],
)
def test_put_is_durable_unless_told_otherwise(cli, options, persistent, ttl):
    def listed():
        return next(csv.DictReader(io.StringIO(cli("list").out)))

    cli(f"put docs vectors.csv {options}")
    first = listed()
    cli("put docs vectors.csv --append")
    second = listed()
    for tensor in (first, second):
        assert (tensor["persistent"], tensor["ttl_seconds"]) == (persistent, ttl)
    assert int(first["version"]) < int(second["version"])


def test_the_linkage_matrix_loads_into_scipy(cli):
    cli("cluster vectors.csv --linkage ward -o merges.npy")
    assert_allclose(np.load("merges.npy"), hierarchy.ward([[0, 4], [3, 0], [3, 1]]))


def test_plots_show_labels_as_they_are(cli):
    text = VECTORS.replace("a,", "$a^{$,")
    for command in ("cluster -n 2", "similarity"):
        assert cli(f"{command} --plot plot.svg", text).status == 0
        assert "<!-- $a^{$ -->" in Path("plot.svg").read_text()
    np.save("chain.npy", 1.001 ** np.arange(3000))  # a tree deeper than Python's stack
    assert cli("cluster chain.npy --metric euclidean --linkage single --plot tree.png").status == 0
    assert Path("tree.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("normalize absent.csv", "absent.csv: No such file"),
        ("normalize .", "Is a directory"),
        ("normalize @absent", "no tensor or table named 'absent'"),
        ("normalize vectors.csv -c z", "no column is named 'z'; there are 'name', 'x', 'y'"),
        ("normalize vectors.csv -c name", "line 2, column 'name': 'a' is not a number"),
        ("normalize vectors.csv -o out.xlsx", "end the name in .csv"),
        ("normalize vectors.csv -o absent/out.csv", "no folder absent"),
        ("normalize vectors.csv --norm l3", "invalid choice"),
        ("normalize vectors.csv --server http://127.0.0.1:1", "HOST:PORT"),
        ("normalize vectors.csv --norm l1 --norm l2", "--norm is given twice"),
        ("normalize vectors.csv -o a.csv --output b.csv", "--output is given twice"),
        ("--timeout 5 normalize vectors.csv --timeout 6", "--timeout is given twice"),
        ("put x vectors.csv --persist --no-persist", "contradict"),
        ("similarity vectors.csv -c x", "--metric euclidean"),
        ("reduce vectors.csv --ddof 1", "ddof"),
        ("reduce vectors.csv --op quantile", "needs --quantiles"),
        ("reduce vectors.csv --quantiles 90", "'90' is not a number from 0 to 1"),
        ("reduce vectors.csv --op var --ddof 99999999999", "out of range"),
        ("reduce-by-key embeddings.npy", "--key"),
        ("argmax vectors.csv -k 0", "k is 0"),
        ("similarity vectors.csv --plot vectors.csv", ".png"),
        ("similarity vectors.csv -k 1 --plot p.png", "--top-k"),
        ("cluster vectors.csv -n 9", "num_clusters"),
        ("put x vectors.csv --ttl soon", "not a duration"),
        ("put a/b embeddings.npy", "a/b"),
    ],
)
def test_a_failure_is_one_line(cli, command, cause):
    status, out, err = cli(command)
    assert status != 0
    assert out == ""
    assert cause in err
    assert err.count("\n") == 1


def test_an_unreachable_server(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        status, _, err = cli(f"--server {address} normalize vectors.csv -o sales.csv")
    assert status == 1
    assert re.fullmatch(f"vecreduce: cannot reach {address}: .*refused.*\n", err)
    assert Path("sales.csv").read_text() == SALES


def test_a_closed_pipe_is_quiet(monkeypatch):
    np.save("long.npy", np.ones((50_000, 2)))
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE / "src"))
    pipeline = f"'{sys.executable}' -m vecreduce normalize long.npy --norm max | head -n 1"
    done = subprocess.run(pipeline, shell=True, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1,1\n", "")


def test_a_terminal_gets_a_progress_bar(client, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with console.progress_bar("put", delay=0) as progress:
        client.with_options(progress=progress).put("x", np.ones((3, 2)))
    assert re.search(r"put: .* rows", terminal.getvalue())


# A backup needs a server with an administrator, and has tests of its own.
@pytest.mark.parametrize("name", [name for name in arguments._COMMANDS if name != "backup"])
def test_the_examples_in_help_work(cli, server, name):
    cli("put docs embeddings.npy")
    articles = {"id": ["a7"], "embedding": [[1.0, 2.0]], "tenant": "acme", "year": 1, "tags": [[]]}
    pd.DataFrame(articles).to_parquet("articles.parquet")
    cli("upsert articles articles.parquet")
    cli("upsert numbered embeddings.npy --first-id 0")
    help = cli(f"{name} --help").out.replace("HOST:PORT", server.address)
    examples = re.findall(r"^  vecreduce (.*)", help, re.MULTILINE)
    assert examples
    for example in examples:
        assert cli(shlex.split(example)).status == 0, example
