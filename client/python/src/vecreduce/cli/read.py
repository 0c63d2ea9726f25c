"""Opens a file or standard input, and hands it to the reader of its format."""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vecreduce._arrays import Array
from vecreduce.cli import read_arrays
from vecreduce.cli.console import UsageError
from vecreduce.cli.frame import Frame, ReadOptions, from_arrays, from_arrow
from vecreduce.cli.layout import Layout, TextFile, find_layout
from vecreduce.cli.read_json import read_json
from vecreduce.cli.read_text import read_text

_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4")  # those that Arrow knows

# Formats are known by a pattern of their first bytes, and by suffix only if they have none.
_ARROW_FORMATS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "Parquet": (rb"PAR1\x15", lambda file: pq.ParquetFile(file).read()),
    "Arrow": (rb"ARROW1\0", lambda file: pa.ipc.open_file(file).read_all()),
    "Arrow stream": (rb"\xff{4}", lambda file: pa.ipc.open_stream(file).read_all()),
}
_SAVE = "save the table as CSV, Parquet or .npy"
_REFUSED = {
    rb"\x1f\x8b": "compressed with gzip; end its name in .gz, or pipe it through zcat",
    rb"BZh\d1AY&SY": "compressed with bzip2; end its name in .bz2, or pipe it through bzcat",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; end its name in .zst, or pipe it through zstdcat",
    rb"\xfd7zXZ": "compressed with xz; pipe it through xzcat",
    rb"PK\x03\x04.*data\.pkl": f"a PyTorch file, whose pickle could run code; {_SAVE}",
    rb"PK\x03\x04.*(Types\]\.xml|xl/|docProps/)|\xd0\xcf\x11\xe0": f"an Excel workbook; {_SAVE}",
    rb"PK\x03\x04.*opendocument": f"an OpenDocument workbook; {_SAVE}",
    rb"PK\x03\x04|7z\xbc\xaf|.{257}ustar[\0 ]": "a compressed zip, 7z or tar archive; unpack it",
    rb"\x80[\x02-\x05]": f"a Python pickle, which could run code; {_SAVE}",
    rb"\x89HDF": f"an HDF5 file; {_SAVE}",
    rb"SQLite format 3": f"an SQLite database; {_SAVE}",
    rb"MATLAB \d": f"a MATLAB file; {_SAVE}",
    rb"%%MatrixMarket": f"a Matrix Market file; {_SAVE}",
    rb"(%[^\n]*\n|\s)*(?i:@relation)\s": f"an ARFF file; {_SAVE}",
    rb"[-+.\d]+( qid:\d+)?( \d+:[-+.\de]+){2}": f"a LIBSVM file; {_SAVE}",
    rb"\s*<(?i:\?xml|!doctype|html|table)": f"XML or HTML; {_SAVE}",
}
_REFUSED_SUFFIXES = ("avro", "faiss", "fbin", "gguf", "i8bin", "ibin", "nc", "orc", "rds", "u8bin")


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Names the file in any complaint about it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{source_name(path)}: {error}") from None


def read_file(
    path: str,
    options: ReadOptions,
    layout: Callable[[TextFile], Layout] = find_layout,
    *,
    all_arrays: bool = False,
) -> Frame | Array:
    """With `all_arrays`, those of an archive are the columns of a frame."""
    choose = read_arrays.chooser(options.array, all_arrays=all_arrays)
    source, name = source_name(path), Path(path)
    data = _contents(path)
    suffix = Path(name.stem if name.suffix in _COMPRESSED else name).suffix.lower()[1:]
    if not (start := data[:4096].to_pybytes()):
        raise UsageError("there are no rows")
    if suffix in read_arrays.VECS_DTYPES:
        with _damaged(f".{suffix}"):
            return read_arrays.read_vecs(data, suffix)
    if re.match(rb'.{4}\0{4}\{\s*"', start, re.DOTALL):
        with _damaged("safetensors"):
            return _of_archive(source, read_arrays.read_safetensors(data, choose))
    if start.startswith(b"\x93NUMPY"):
        with _damaged(".npy"):
            return read_arrays.read_npy(data)
    if re.match(rb"PK\x03\x04.{26}[^\0]*?\.npy", start, re.DOTALL):
        with _damaged(".npz"):
            return _of_archive(source, read_arrays.read_npz(data, choose))
    for format, (pattern, read) in _ARROW_FORMATS.items():
        if re.match(pattern, start):
            with _damaged(format):
                return from_arrow(source, read(pa.BufferReader(data)))
    for pattern, description in _REFUSED.items():
        if re.match(pattern, start, re.DOTALL):
            raise UsageError(f"this is {description}")
    if suffix in _REFUSED_SUFFIXES:
        raise UsageError(f".{suffix} files cannot be read; {_SAVE}")
    text = _decode(data, options.encoding)
    is_lines = suffix in ("jsonl", "ndjson")
    if is_lines or suffix == "json" or re.match(r'\s*(\{\s*"|\[\s*[\[{"\n])', text):
        return read_json(source, text, is_lines=is_lines)
    file = TextFile(source, (text if text.endswith("\n") else text + "\n").encode(), options)
    del text
    return read_text(file, layout(file))


def _of_archive(source: str, arrays: dict[str, Array]) -> Frame | Array:
    return from_arrays(source, arrays) if len(arrays) > 1 else next(iter(arrays.values()))


def _contents(path: str) -> Any:
    """An Arrow buffer. A plain file is mapped, so that a large array stays on disk."""
    if path == "-":
        if sys.stdin.isatty():
            raise UsageError("nothing is piped in; name a file")
        return pa.py_buffer(sys.stdin.buffer.read())
    if not Path(path).is_file():
        return pa.py_buffer(Path(path).read_bytes())
    if not path.endswith(_COMPRESSED):
        return pa.memory_map(path).read_buffer()
    with _damaged(Path(path).suffix):
        return pa.py_buffer(pa.input_stream(path, compression="detect").read())


def _decode(data: Any, encoding: str) -> str:
    try:
        return io.TextIOWrapper(pa.BufferReader(data), encoding).read()
    except UnicodeError:
        raise UsageError(
            f"this is not {encoding.removesuffix('-sig')} text; save it as CSV UTF-8,"
            " or pass its --encoding, such as cp1252 or utf-16"
        ) from None


@contextlib.contextmanager
def _damaged(format: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # each library has its own
        raise UsageError(f"this {format} file is damaged or cannot be read: {error}") from None
