"""A well-known format gives the numbers that were saved in it, or is refused by its name."""

import bz2
import decimal
import gzip
import io
import json
import lzma
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

ROWS = np.float32([[1, 2, 2], [2, 3, 6]])
CSV = b"x,y,z\n1,2,2\n2,3,6\n"
FRAME = pd.DataFrame(ROWS, columns=["x", "y", "z"])


def saved(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def parquet(**columns):
    return saved(lambda file: pq.write_table(pa.table(columns), file))


def arrow_stream(file):
    with pa.ipc.new_stream(file, (table := pa.table(FRAME)).schema) as writer:
        writer.write(table)


def zipped(member):
    def save(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(member, CSV)

    return saved(save)


def safetensors(dtype, data):
    tensor = {"dtype": dtype, "shape": ROWS.shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"__metadata__": {}, "rows": tensor}).encode()
    return struct.pack("<Q", len(header)) + header + data


NPY = saved(lambda file: np.save(file, ROWS))
FVECS = b"".join(struct.pack("<i3f", 3, *row) for row in ROWS)
READ = {
    "a.csv.gz": gzip.compress(CSV[:9]) + gzip.compress(CSV[9:]),
    "a.csv.bz2": bz2.compress(CSV),
    "a.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "a.csv.lz4": pa.compress(CSV, "lz4", asbytes=True),
    "a.npy.gz": gzip.compress(NPY),
    "records.npy": saved(lambda file: np.save(file, FRAME.to_records(index=False))),
    "a.npz": saved(lambda file: np.savez_compressed(file, ROWS)),
    "a.fvecs": FVECS,
    "a.fvecs.gz": gzip.compress(FVECS),
    "a.bvecs": b"".join(struct.pack("<i3B", 3, *row) for row in ROWS.astype(int)),
    "f32.safetensors": safetensors("F32", ROWS.tobytes()),
    "bf16.safetensors": safetensors("BF16", ROWS.view("<u2")[:, 1::2].tobytes()),
    "a.feather": saved(FRAME.to_feather),
    "a.arrows": saved(arrow_stream),
    "lists.parquet": parquet(v=ROWS.tolist()),
    "fixed.parquet": parquet(v=pa.array(ROWS.tolist(), pa.list_(pa.float32(), 3))),
    "tensor.parquet": parquet(v=pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS[:, None].copy())),
    "struct.parquet": parquet(v=FRAME.to_dict("records")),
    "spelled.parquet": parquet(v=[*map(str, ROWS.tolist())]),
    "decimal.parquet": parquet(x=[decimal.Decimal("3.0"), decimal.Decimal("7.0")], y=[2, 4]),
    "records.jsonl": FRAME.to_json(orient="records", lines=True).encode(),
    "vectors.jsonl": b"[1, 2, 2]\n\n[2, 3.0, 6]\n",
    "nested.jsonl": b'{"a": {"v": [1, 2, 2]}}\n{"a": {"v": [2, 3, 6]}}',
    "shuffled.jsonl": b'{"x": 1, "y": 4}\n{"y": 1, "x": 10}',
    "records.json": FRAME.to_json(orient="records", indent=2).encode(),
    "misnamed.jsonl": FRAME.to_json(orient="records").encode(),
    "vectors.json": json.dumps(ROWS.tolist()).encode(),
    "lists.csv": pd.DataFrame({"v": ROWS.tolist()}).to_csv(index=False).encode(),
    "arrays.csv": pd.DataFrame({"v": list(ROWS)}).to_csv(index=False).encode(),
    "scalars.csv": pd.DataFrame({"v": [*map(list, ROWS)]}).to_csv(index=False).encode(),
    "postgres.csv": b'v\n"{1,2,2}"\n"{2,3,6}"\n',
}


@pytest.mark.parametrize("name", READ)
def test_a_format_is_read(cli, name):
    Path(name).write_bytes(READ[name])
    status, out, err = cli(f"reduce {name}")
    assert (status, out.removeprefix("sum\n"), err) == (0, "5\n11\n", "")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", gzip.compress(CSV), "gzip"),
        ("a.csv.xz", lzma.compress(CSV), "xz"),
        ("a.zip", zipped("a.csv"), "zip"),
        ("a.xlsx", zipped("[Content_Types].xml"), "Excel"),
        ("a.pt", zipped("a/data.pkl"), "PyTorch"),
        ("a.pkl", pickle.dumps(ROWS), "pickle"),
        ("a.h5", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("a.fbin", struct.pack("<2i", 2, 3) + ROWS.tobytes(), ".fbin files"),
        ("a.txt", b"1 1:0.5 3:2\n-1 2:1 3:4\n", "LIBSVM"),
        (
            "a.mtx",
            b"%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 5\n",
            "Matrix Market",
        ),
        ("a.json", FRAME.to_json().encode(), "where the rows are in this JSON"),
        ("a.jsonl", b"[1, 2]\n[3, 4\n", "not valid JSON"),
        ("a.npz", saved(lambda file: np.savez(file, a=ROWS, b=ROWS)), "'a', 'b'; choose one"),
        ("a.npy", saved(lambda file: np.save(file, np.array([{}]))), "Python objects"),
        ("a.npy", saved(lambda file: np.save(file, np.ones((2, 2, 2)))), "shape (2, 2, 2)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_is_refused_by_name(cli, name, content, cause):
    Path(name).write_bytes(content)
    status, out, err = cli(f"reduce {name}")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err.removeprefix(f"vecreduce: {name}")


@pytest.mark.parametrize(
    "name",
    [
        "a.csv.gz",
        "a.npz",
        "records.npy",
        "a.fvecs",
        "f32.safetensors",
        "a.feather",
        "lists.parquet",
    ],
)
def test_a_file_that_was_cut_short_is_refused(cli, name):
    Path(name).write_bytes(READ[name][:-12])
    status, out, err = cli(f"reduce {name}")
    assert (status, out) == (1, "")
    assert "is damaged" in err or "is cut short" in err


def test_an_arrow_file_of_polars(cli):
    kinds = pl.Series(["a", "b"], dtype=pl.Categorical)
    pl.DataFrame({"name": ["c", "d"], "kind": kinds, "v": ROWS}).write_ipc("a.arrow")
    assert cli("reduce a.arrow").out == "name,kind,sum\nc,a,5\nd,b,11\n"


def test_one_of_several_arrays(cli):
    np.savez("a.npz", other=-ROWS, rows=ROWS)
    assert cli("reduce a.npz --array rows").out == "5\n11\n"


@pytest.mark.parametrize("suffix", ["csv", "tsv", "npy", "parquet"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_format_keeps_every_bit(cli, client, rng, suffix, dtype):
    x = (rng.normal(size=(40, 3)) * 10.0 ** rng.integers(-30, 30, (40, 3))).astype(dtype)
    client.put("x", x)
    assert cli(f"get x -o x.{suffix}").status == 0
    assert cli(f"put y --dtype {dtype}", Path(f"x.{suffix}").read_bytes()).status == 0
    assert_array_equal(client.get("y"), x, strict=True)


def test_npy_in_fortran_order_flat_and_by_column(cli):
    np.save("f.npy", np.asfortranarray([[7, 1, 2], [7, 3, 4]], ">i2"))
    assert cli("reduce f.npy").out == "10\n14\n"
    assert cli("reduce-by-key f.npy --key 1").out == "7,4,6\n"
    np.save("flat.npy", [3.0, 4.0])
    assert cli("normalize flat.npy -o flat.npy").status == 0
    np.testing.assert_allclose(np.load("flat.npy"), [0.6, 0.8])


def test_parquet_with_an_index_and_embeddings(cli):
    vectors = [np.float32([0, 4]), np.float32([2, 0])]
    pd.DataFrame({"title": ["a", "b"], "v": vectors}, index=[10, 7]).to_parquet("in.parquet")
    assert cli("normalize in.parquet").out == "title,,v_0,v_1\na,10,0,1\nb,7,1,0\n"
    cli("normalize in.parquet -o out.parquet")
    written = pd.read_parquet("out.parquet")
    assert (list(written.title), written.v_1.dtype) == (["a", "b"], np.float32)
    assert "'a' is not a number" in cli("normalize in.parquet -c title").err


@pytest.mark.parametrize("number", [int, float])
@pytest.mark.parametrize(
    "rows", [[{"x": 1, "y": 2}, {"x": None, "y": 3}], [{"v": [1, 2]}, {"v": [None, 3]}]]
)
def test_a_missing_value_is_refused_unless_it_has_a_meaning(cli, rows, number):
    text = json.dumps(rows)
    table = pa.Table.from_pylist(json.loads(text, parse_int=number))
    for content in (text, parquet(**table.to_pydict())):
        assert "row 2, column" in (refusal := cli("reduce", content).err)
        assert "a value is missing" in refusal
        assert cli("reduce --op mean --skip-nan", content).out == "mean\n1.5\n3\n"
        assert cli("reduce --op mean --missing zero", content).out == "mean\n1.5\n1.5\n"
        assert cli("reduce --op mean --missing nan", content).out == "mean\n1.5\nnan\n"


def test_missing_and_uneven_vectors(cli):
    absent = parquet(v=[[1, 2], None, [3, 4]])
    assert "row 2, column 'v': a value is missing" in cli("reduce", absent).err
    assert cli("reduce --missing nan", absent).out == "sum\n3\nnan\n7\n"
    uneven = parquet(v=[[1, 2], None, [3], [4, 5]])
    assert "row 3, column 'v': the vector has 1 numbers" in cli("reduce --skip-nan", uneven).err


def test_integers_past_2_to_the_53_stay_exact_or_are_refused(cli):
    large = 2**53 + 1
    for exact in (parquet(x=[large], y=[2]), json.dumps({"x": large, "y": 2})):
        assert cli("reduce", exact).out == f"sum\n{large + 2}\n"
    for rounded in (
        parquet(x=[large], y=[0.5]),
        parquet(x=[large, None]),
        json.dumps([[large, 0.5]]),
        json.dumps([[2**64 + 1, 1]]),
    ):
        assert "would be rounded" in cli("reduce --skip-nan", rounded).err
        assert cli("reduce --skip-nan --round", rounded).status == 0
    cli("put floats", "0.5\n")
    for content in (f"{large}\n", parquet(x=[large])):
        assert "round" in cli("put floats --append", content).err
        assert cli("put floats --append --round", content).status == 0
    assert cli("get floats").out == "0.5\n" + f"{2**53}\n" * 2
