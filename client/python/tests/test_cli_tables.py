"""The command's tables: files in, conditions, and columns as inputs."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

CSV = """\
id,tenant,year,price,ok,seen,tags,embedding
007,acme,2019,1.5,true,2024-01-31,"[""x""]","[1,0]"
7,acme,2021,2,false,2024-02-01 09:30,"[""x"", ""y""]","[0,1]"
c,O'Neil and Co,,,,,[],"[3,4]"
"""
PRINTED = """\
id,embedding,ok,price,seen,tags,tenant,year
007,"[1,0]",true,1.5,2024-01-31T00:00:00Z,"[""x""]",acme,2019
7,"[0,1]",false,2,2024-02-01T09:30:00Z,"[""x"", ""y""]",acme,2021
c,"[3,4]",,,,[],O'Neil and Co,
"""
ALL = "-c embedding,ok,price,seen,tags,tenant,year"


@pytest.fixture
def run(cli):
    def call(command, stdin=""):
        status, out, err = cli(shlex.split(command), stdin)
        assert status == 0, err
        return out

    return call


@pytest.fixture
def docs(run):
    run("upsert docs", CSV)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_what_get_writes_upsert_reads(run, docs, client, suffix):
    run(f"get docs -o copy.{suffix}")
    run(f"upsert copy copy.{suffix}")
    assert run(f"get copy {ALL}") == run(f"get docs {ALL}") == PRINTED
    assert client.table("copy").info().columns == client.table("docs").info().columns


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("id,land\na,NA\nb,\nc,DE", "", "id,land a,NA b, c,DE"),
        ("Export\n\nID;price\n1;1.234,5\n2;2", "", "id,price 1,1234.5 2,2"),
        ("id,zip\n1,01234\n2,98765", "", "id,zip 1,01234 2,98765"),
        ("sku,n\na,1\na,2", "--id sku", "id,n a,2"),
        ("id,v1,v0\na,2,1\nb,,", "", 'id,embedding a,"[1,2]" b,'),
        ("id,x,y\na,1,2", "--vector at=x,y", 'id,at a,"[1,2]"'),
        ("cat 0.5 1\ndog 2 3", "", 'id,embedding cat,"[0.5,1]" dog,"[2,3]"'),
        ("1,2\n3,4", "--first-id 5", 'id,embedding 5,"[1,2]" 6,"[3,4]"'),
        (",id,tags\n0,1,\"['a' 'b']\"", "", 'id,tags 1,"[""a"", ""b""]"'),
        ("id,tags\n1,a|b", "--type tags=text_list", 'id,tags 1,"[""a"", ""b""]"'),
        ("id,at\n1,31.01.2024", "", "id,at 1,2024-01-31T00:00:00Z"),
        ("id,at\n1,1/2/2024\n2,1/31/24", "", "id,at 1,2024-01-02T00:00:00Z 2,2024-01-31T00:00:00Z"),
        ("id,at\n1,1/2/2024 1:05 PM +01", "--dates dmy", "id,at 1,2024-02-01T12:05:00Z"),
        ('{"id": "007", "m": {"n": 1}}\n{"id": 7}', "", "id,m.n 007,1 7,"),
        ('[{"id": 1, "at": "Jan 31, 2024"}]', "", "id,at 1,2024-01-31T00:00:00Z"),
        ('{"id": 1, "t": ["2"], "v": ["0.5", "1.0"]}', "", 'id,t,v 1,"[""2""]","[0.5,1]"'),
        ("id,at\n1,01.02.2024", "--dates mdy", "id,at 1,2024-01-02T00:00:00Z"),
        ("id,'@at\n1,x", "-c @at", "id,'@at 1,x"),
        ("a,b\nx,TX\ny,ID", "--first-id 0 --header", "id,a,b 0,x,TX 1,y,ID"),
        (",lang,n\nx,en,1\ny,id,2", "", "id,lang,n x,en,1 y,id,2"),
        ('id,v,x1,x2\na,"[1,2]",3,4', "", 'id,v,x1,x2 a,"[1,2]",3,4'),
        ("id,f1,f2\na,1,2", "--type f1=number --type f2=number", "id,f1,f2 a,1,2"),
        ('id,v\na,"[9007199254740993,1]"', "--dtype int64", 'id,v a,"[9007199254740993,1]"'),
        ("id,name\n1,=1+1", "", "id,name 1,'=1+1"),
    ],
)
def test_text_files(run, text, options, expected):
    run(f"upsert t {options}", text)
    assert run("get t").split() == expected.split()


def test_files_of_arrays(run):
    vectors = np.array([[1, 2], [3, 4]], np.float16)
    np.save("v.npy", vectors)
    np.savez("both.npz", ids=["007", "b"], embedding=vectors)
    Path("ids.txt").write_text("007\nb\n")
    pd.DataFrame({"embedding": list(vectors)}, ["007", "b"]).to_parquet("indexed.parquet")
    for name, source in enumerate(["v.npy --ids-from ids.txt", "both.npz", "indexed.parquet"]):
        assert "embedding:float16[2]" in run(f"upsert t{name} {source}")
        assert run(f"get t{name}") == 'id,embedding\n007,"[1,2]"\nb,"[3,4]"\n'
    run("get t0 -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), vectors, strict=True)


def test_the_table_types_later_files(run, docs):
    run("upsert docs", "Id,Tenant,Price,Tags\n12,42,3,z")
    run("update docs", "id,ok\n12,yes")
    out = run("get docs --ids 12 -c tenant,price,tags,ok")
    assert out == 'id,tenant,price,tags,ok\n12,42,3,"[""z""]",true\n'


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("tenant=acme", "007 7"),
        ("id=007", "007"),
        ("Year >= 2020", "7"),
        ("year<2020.5 or ok=false and price=2", "007 7"),
        ("tenant != acme", "c"),
        ('tenant="O\'Neil and Co"', "c"),
        ("year in (2019, 2020)", "007"),
        ("id NOT IN 7,'c'", "007"),
        ("tags contains y", "7"),
        ("tags=x and seen<2024-02-01", "007"),
        ("year is null", "c"),
        ('{"seen": {"$gt": "2024-02-01"}, "tenant": "acme"}', "7"),
    ],
)
def test_where(run, docs, where, ids):
    assert run(f"get docs -c id --where {shlex.quote(where)}").split() == ["id", *ids.split()]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("count docs --where tenant=acme --where year=2019", "1"),
        ("get docs --limit 1 -c year", "id,year 007,2019"),
        ("delete docs --ids 7,z", "deleted 1"),
        ("delete docs --where tenant=acme", "deleted 2"),
        ("normalize @docs --norms --where id=c", "id,norm c,5"),
        ("reduce @docs:embedding --where tenant=acme", "id,sum 007,1 7,1"),
        ("reduce @docs -c year --op max --op argmin", "op,year max,2021 argmin,007"),
        ("reduce @docs:seen --op min", "seen 2024-01-31T00:00:00Z"),
        ("reduce-by-key @docs:price -k tenant,ok", "tenant,ok,price acme,false,2 acme,true,1.5"),
        ("reduce-by-key @docs:year -k tenant --op argmax", "tenant,year acme,7"),
        ("argmax @docs:year", "column,index,id,value year,1,7,2021"),
        ("cluster @docs -n 2", "id,cluster 007,0 7,1 c,1"),
        (
            "similarity - @docs -k 3 --metric dot --where tenant=acme --show year",
            "query,rank,id,score,year 0,1,7,2,2021 0,2,007,1,2019",
        ),
        (
            "similarity - @docs -k 3 --metric dot --group-by tenant",
            "query,rank,id,score 0,1,c,11 0,2,7,2",
        ),
        ("similarity - @docs --metric dot", "007,7,c 1,2,11"),
        (
            "similarity @docs --metric dot --threshold 4",
            "query,query_id,rank,id,score 1,7,1,c,4 2,c,1,7,4",
        ),
    ],
)
def test_commands(run, docs, command, expected):
    assert run(command, "1,2\n").split() == expected.split()


@pytest.mark.parametrize(
    ("command", "stdin", "cause"),
    [
        ("upsert new", "name,x\na,1", "has no ids"),
        ("upsert new", "id,x\n,1", "line 2, column 'id': the id is missing"),
        ("upsert new", "id,x\na,1\nb,2\nc,3O", "line 4, column 'x': '3O' is not a number"),
        ("upsert new", "id,at\na,01/02/2024", "--dates dmy"),
        ("upsert new", "id,at\na,24-01-31", "--dates dmy"),
        ("upsert new", "id,x\na,1\nTotal,1", "row of totals"),
        ("upsert new", '{"id": 1, "v": [1, null]}', "the vector lacks"),
        ("upsert new", "id,x,X\na,1,2", "two columns"),
        ("upsert new", "id,v0,v1\na,1,", "line 2: the vector lacks"),
        ("upsert docs", "id,year\na,soon", "'soon' is not a number"),
        ("upsert docs", 'id,embedding\na,"[1,2,3]"', "embedding"),
        ("update docs", '{"id": "c", "year": 1}\n{"id": "7"}', "some records lack 'year'"),
        ("delete docs", "", "is a table"),
        ("delete docs 7", "", "is a table"),
        ("delete docs --where {}", "", "delete needs ids"),
        ("delete docs --where tenant!=", "", "cannot read"),
        ("delete docs --where tenant!=acme,year=1", "", "cannot read"),
        ("delete docs --where 'tenant!=acme or globex'", "", "cannot read"),
        ("delete docs --where year", "", "'year>=2020'"),
        ("delete docs --where yaer!=1", "", "no column 'yaer'"),
        ("delete docs --where year!=soon", "", "has type integer"),
        ("""delete docs --where '{"year": [1]}'""", "", "$in"),
        ("""delete docs --where '{"year": 1, "year": 2019}'""", "", "twice"),
        ("drop docs dcos", "", "dcos"),
        ("reduce --where x=1", "1,2", "needs an input such as"),
        ("reduce @dcos", "", "no tensor or table named 'dcos'"),
    ],
)
def test_a_failure_is_one_line_and_changes_nothing(cli, client, docs, command, stdin, cause):
    before = client.tables()
    status, out, err = cli(shlex.split(command), stdin)
    assert (status, out) == (1, "")
    assert cause in err.splitlines()[-1]
    assert client.tables() == before


def test_listing_and_dropping(run, docs):
    assert run("tables").splitlines()[1].startswith("docs,3,")
    assert "embedding,vector,float64,2" in run("tables docs").split()
    run("drop docs")
    assert len(run("tables").splitlines()) == 1


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_text_that_is_kept_from_running_as_a_formula_comes_back_unchanged(run, client, suffix):
    texts = ["- a point", "@ann", "=1+1", "'=1", "''@x", "'tis", "-5", "'-5", "plain"]
    table = client.table("t")
    table.upsert({"id": texts, "body": texts[::-1]})
    run(f"get t -o copy.{suffix}")
    assert "\n'@ann" in Path(f"copy.{suffix}").read_text()
    run(f"upsert t copy.{suffix}")
    rows = table.get()
    assert (rows["id"].tolist(), rows["body"].tolist()) == (texts, texts[::-1])
    run(f"delete t --ids-from copy.{suffix}")
    assert table.count() == 0


@pytest.mark.parametrize(("text", "noted"), [("", True), ("a\n", True), ("a b", False)])
def test_get_says_when_delimited_text_cannot_hold_a_text(cli, client, text, noted):
    client.table("t").upsert({"id": [1, 2], "body": [text, None]})
    assert ("Parquet" in cli(["get", "t"])[2]) == noted


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("tenant!=acme and", "no condition after it"),
        ("tenant!=\u201cacme\u201d", "quotes"),
        ('tenant!="acme', "quotes"),
        ("tenant!=acme,bolt", "not in"),
        ("tenant not in (acme, bolt", "bracket"),
        ("tenant not in ()", "lacks a value"),
        ("year not in ,", "lacks a value"),
        ("tenant not in {acme,bolt}", "bracket"),
        ("tenant!=acme)", "bracket"),
        ("tenant!=acme;", "semicolon"),
        ("tenant!=NULL", "is missing"),
        ("(year=1 or year=2) and ok=true", "as JSON"),
        ("not tenant=acme", "as JSON"),
    ],
)
def test_a_slip_in_a_condition_deletes_nothing(cli, client, docs, where, cause):
    status, _, err = cli(["delete", "docs", "--where", where])
    assert status != 0
    assert cause in err
    assert client.table("docs").count() == 3


def test_text_that_looks_like_a_slip_matches_in_quotes(cli, client):
    texts = ["a,b", "null", "this and", "(x", "'tis"]
    client.table("t").upsert({"id": texts})
    for text in texts:
        assert cli(["count", "t", "--where", f'id="{text}"'])[1] == "1\n"


@pytest.mark.parametrize(("suffix", "into"), [("csv", "t"), ("parquet", "t"), ("parquet", "new")])
def test_columns_that_look_like_something_else_come_back_as_they_were(run, client, suffix, into):
    rows = {"id": ["a"], "v": np.int8([[1, 2]]), "x1": [3], "x2": [4], "@at": ["52.5, 13.4"]}
    client.table("t").upsert(rows)
    before = run("get t"), client.table("t").info().columns
    run(f"get t -o copy.{suffix}")
    run(f"upsert {into} copy.{suffix}")
    assert (run(f"get {into}"), client.table(into).info().columns) == before


def test_a_series_of_the_tables_own_columns_is_no_vector(run, client):
    client.table("t").upsert({"id": ["a"], "embedding": [[1.0, 0.0]], "f1": [0.1], "f2": [0.2]})
    run("update t", "id,f1,f2\na,0.9,0.8")
    assert run("get t").split() == ["id,embedding,f1,f2", 'a,"[1,0]",0.9,0.8']


def test_only_a_column_that_has_had_a_value_types_later_files(run, client):
    run("upsert t", 'id,Title,emb,n\na,x,"[1,2]",')
    run("delete t --ids a")
    run("upsert t", "id,title,v0,v1,n\n7,8,3,4,5")
    rows = {name: cells.tolist() for name, cells in client.table("t").get().items()}
    assert rows == {"id": ["7"], "Title": ["8"], "emb": [[3, 4]], "n": [5]}
