"""Embeds paragraphs of text files with all-MiniLM-L6-v2 into a FLOAT16 .npy file.

The search benchmark and the test of real embeddings read that file. This needs onnxruntime,
tokenizers 1.0 and huggingface_hub, and downloads the model (90 MB) once.
"""

import argparse
import random
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 32
BATCH = 64


def sentences(folders: list[Path]) -> Iterator[str]:
    """The first sentence of each paragraph that reads like prose."""
    for path in sorted(file for folder in folders for file in folder.rglob("*")):
        if not path.is_file() or path.suffix in (".gz", ".html", ".pyc", ".so"):
            continue
        for paragraph in re.split(r"\n\s*\n", path.read_text(errors="replace")):
            text = " ".join(paragraph.split())
            if match := re.match(r"[A-Z][A-Za-z ,'()-]{30,160}\.", text):
                yield match.group()


def embed(texts: list[str]) -> npt.NDArray[np.float32]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.truncation = Truncation(max_length=MAX_TOKENS)
    tokenizer.padding = Padding()
    encoder = tokenizer.compile()
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    rows = np.empty((len(texts), 384), np.float32)
    by_length = np.argsort([len(text) for text in texts])  # for less padding
    for first in range(0, len(texts), BATCH):
        places = by_length[first : first + BATCH]
        tokens = encoder.encode_batch([texts[place] for place in places])
        ids = np.array([each.ids for each in tokens])
        used = np.array([each.attention_mask for each in tokens])
        inputs = {
            "input_ids": ids,
            "attention_mask": used,
            "token_type_ids": np.zeros_like(ids),
        }
        rows[places] = (model.run(None, inputs)[0] * used[:, :, None]).sum(axis=1)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("folders", type=Path, nargs="*", default=[Path("/usr/share/doc")])
    parser.add_argument("--rows", type=int, default=5000)
    arguments = parser.parse_args()
    texts = sorted(set(sentences(arguments.folders)))
    random.Random(0).shuffle(texts)
    rows = embed(texts[: arguments.rows])
    np.save(arguments.output, rows.astype(np.float16))
    print(f"{arguments.output}: {len(rows)} rows from {len(texts)} sentences")


if __name__ == "__main__":
    main()
