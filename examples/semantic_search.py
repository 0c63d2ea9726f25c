"""Finds the paragraphs of text files that answer a question, whatever words they use.

Needs `pip install onnxruntime 'tokenizers>=1' huggingface_hub`. The first run downloads the
sentence-embedding model all-MiniLM-L6-v2 from Hugging Face.
"""

import argparse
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
parser.add_argument("--ask", action="append", metavar="QUESTION")
parser.add_argument("--top-k", type=int, default=3)
args = parser.parse_args()

files = args.files or sorted(
    {path.resolve() for path in Path("/usr/share/common-licenses").glob("*")}
)
sources = {
    " ".join(paragraph.split()): file.name
    for file in files
    for paragraph in re.split(r"\n\s*\n", file.read_text("utf-8-sig", "replace"))
    if len(paragraph.split()) >= 8
}
paragraphs = list(sources)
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


print(f"embedding {len(paragraphs):,} paragraphs", flush=True)
embeddings = np.array([embed(paragraph) for paragraph in paragraphs], np.float16)

with vecreduce.Client(args.server) as client:
    corpus = client.put("example.paragraphs", embeddings, ttl=600)
    for question in args.ask or QUESTIONS:
        query = embed(question)
        found = client.similarity(query, corpus, top_k=min(args.top_k, len(paragraphs)))

        rows = embeddings.astype(np.float64)
        cosines = rows @ query / np.linalg.norm(rows, axis=1) / np.linalg.norm(query)
        np.testing.assert_allclose(
            cosines[found.indices], -np.sort(-cosines)[: args.top_k], atol=1e-5
        )

        print(f"\n{question}")
        for row, score in zip(found.indices, found.scores, strict=True):
            text = paragraphs[row]
            print(f"  {score:.2f} {sources[text]}: {textwrap.shorten(text, 160)}")
