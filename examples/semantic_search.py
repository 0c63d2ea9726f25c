"""Finds the paragraphs of text files that answer a question, whatever words they use.

The paragraphs live in a table, with their text and their embeddings, so the server is the only
store. A second run embeds only the paragraphs that are new, and deletes those that are gone.

Needs `pip install onnxruntime 'tokenizers>=1' huggingface_hub`. The first run downloads the
sentence-embedding model all-MiniLM-L6-v2 from Hugging Face.
"""

import argparse
import hashlib
import re
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer, Truncation

import vecreduce

MODEL = "Xenova/all-MiniLM-L6-v2"
QUESTIONS = ["Can I sell copies for money?", "Who pays if the program destroys my files?"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="*", type=Path, help="default: the system's licence texts")
parser.add_argument("--server", default="127.0.0.1:50051")
parser.add_argument("--table", default="example.paragraphs")
parser.add_argument("--ask", action="append", metavar="QUESTION")
parser.add_argument("--top-k", type=int, default=3)
parser.add_argument(
    "--one-per-file", action="store_true", help="the best of each of the best files"
)
args = parser.parse_args()

files = args.files or Path("/usr/share/common-licenses").glob("*")
paths = sorted({str(file.resolve()) for file in files})
# An id that follows from the content says by itself whether a paragraph has changed.
paragraphs = {
    hashlib.sha256(f"{path}\n{text}".encode()).hexdigest()[:32]: (path, text)
    for path in paths
    for paragraph in re.split(r"\n\s*\n", Path(path).read_text("utf-8-sig", "replace"))
    if (text := " ".join(paragraph.split())).count(" ") >= 7
}
if not paragraphs:
    parser.error("name text files that have paragraphs of eight words or more")

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=256)
encoder = tokenizer.compile()
model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed(text: str) -> NDArray[np.float32]:
    """The mean of the model's vectors for the text's tokens."""
    ids = np.array([encoder.encode(text).ids], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return np.asarray(model.run(None, inputs)[0][0].mean(axis=0))


with vecreduce.Client(args.server) as client:
    docs = client.table(args.table)
    of_these_files = {"file": {"$in": paths}}  # the table may hold others, from earlier runs
    try:
        known = set(docs.get(where=of_these_files, columns=[])["id"])
    except vecreduce.NotFoundError:
        known = set()

    new = {id: paragraph for id, paragraph in paragraphs.items() if id not in known}
    print(f"embedding {len(new):,} of {len(paragraphs):,} paragraphs", flush=True)
    rows = [
        {"id": id, "file": path, "text": text, "embedding": embed(text)}
        for id, (path, text) in new.items()
    ]
    docs.upsert(rows, dtype="float16")
    docs.delete(known - paragraphs.keys())

    for question in args.ask or QUESTIONS:
        found = client.similarity(
            query := embed(question),
            docs["embedding"],
            top_k=args.top_k,
            where=of_these_files,
            columns=["file", "text"],
            group_by="file" if args.one_per_file else None,
        )
        print(f"\n{question}")
        for score, path, text in zip(found.scores, *found.columns.values(), strict=True):
            if path is not None:  # there may be fewer than top_k matches
                print(f"  {score:.2f} {Path(path).name}: {textwrap.shorten(text, 160)}")

        stored = docs.get(where=of_these_files, columns=["embedding"])["embedding"].astype(float)
        cosines = stored @ query / np.linalg.norm(stored, axis=1) / np.linalg.norm(query)
        np.testing.assert_allclose(found.scores[0], cosines.max(), atol=1e-5)
