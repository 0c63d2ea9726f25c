"""Clusters text files by their TF-IDF vectors, and draws the dendrogram.

The matrix of term counts is uploaded once, and everything made from it stays on the server.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.cluster import hierarchy

import vecreduce

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="*", type=Path, help="default: the system's licence texts")
parser.add_argument("--server", default="127.0.0.1:50051")
parser.add_argument("--terms-by-documents", action="store_true", help="a column for each document")
parser.add_argument("--plot", default="dendrogram.png")
args = parser.parse_args()

files = args.files or sorted(
    {path.resolve() for path in Path("/usr/share/common-licenses").glob("*")}
)
if len(files) < 2:
    parser.error("name at least two text files")
bags = [
    Counter(re.findall(r"[^\W\d_]{2,}", f.read_text("utf-8", "replace").lower())) for f in files
]
terms = sorted({term for bag in bags for term in bag})
counts = np.array([[bag[term] for term in terms] for bag in bags], np.float32)

with vecreduce.Client(args.server) as client:
    term_axis = 0 if args.terms_by_documents else 1
    matrix = client.put("example.counts", counts.T if args.terms_by_documents else counts, ttl=60)

    in_documents = client.reduce(matrix, "count_nonzero", axis=1 - term_axis).values
    idf = np.log((1 + len(files)) / in_documents)
    keep = {"normalized": "example.tfidf"}
    unit = client.normalize(matrix, axis=term_axis, weights=idf, store=keep, ttl=60).normalized
    documents = unit.T if args.terms_by_documents else unit  # a view: nothing is downloaded

    nearest = client.similarity(documents, top_k=1)
    merges = client.cluster(documents, "average", "cosine").merges

tfidf = counts * np.log((1 + len(files)) / np.count_nonzero(counts, axis=0))
expected = hierarchy.linkage(tfidf, "average", "cosine")
np.testing.assert_allclose(hierarchy.cophenet(merges), hierarchy.cophenet(expected), atol=1e-5)

for file, (other,), (score,) in zip(files, nearest.indices, nearest.scores, strict=True):
    print(f"{file.name:>20} is most like {files[other].name} ({score:.2f})")

figure = Figure((7, 1.5 + 0.25 * len(files)), layout="constrained")
axes = figure.add_subplot(title="Average linkage of TF-IDF vectors", xlabel="cosine distance")
names = [file.name.replace("$", r"\$") for file in files]
hierarchy.dendrogram(
    merges, labels=names, orientation="right", above_threshold_color="0.4", ax=axes
)
axes.spines[["top", "right", "left"]].set_visible(False)
figure.savefig(args.plot, dpi=130)
print(f"the tree of {len(files)} documents and {len(terms):,} terms matches SciPy: see {args.plot}")
