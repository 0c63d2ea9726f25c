"""Embeds sentences from text files into a FLOAT16 .npy file, for tests and benchmarks of search.

It needs sentence-transformers, which downloads the model once.
"""

import argparse
import random
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

SUFFIXES = ("", ".txt", ".md", ".rst", ".py", ".h", ".cuh")


def sentences(folders: list[Path]) -> Iterator[str]:
    """Whatever reads like a sentence of prose, in documents and in the comments of programs."""
    for path in sorted(file for folder in folders for file in folder.rglob("*")):
        if path.suffix in SUFFIXES and path.is_file() and path.stat().st_size < 1 << 20:
            text = " ".join(re.sub(r"[#*/]", " ", path.read_text(errors="replace")).split())
            yield from re.findall(r"[A-Z][a-z]* [A-Za-z ,'()-]{30,160}\.", text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("folders", type=Path, nargs="*", default=[Path("/usr/share/doc")])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--prefix", default="", help='e5-small-v2 wants "query: "')
    parser.add_argument("--rows", type=int, default=5000)
    arguments = parser.parse_args()
    texts = sorted(set(sentences(arguments.folders)))
    random.Random(0).shuffle(texts)
    rows = SentenceTransformer(arguments.model).encode(
        texts[: arguments.rows], prompt=arguments.prefix, batch_size=512, normalize_embeddings=True
    )
    np.save(arguments.output, rows.astype(np.float16))
    print(f"{arguments.output}: {len(rows)} rows from {len(texts)} sentences")


if __name__ == "__main__":
    main()
