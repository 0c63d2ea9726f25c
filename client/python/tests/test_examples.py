"""Runs examples/ against the server. The Python ones fail where NumPy or SciPy disagrees."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from support import ROOT, need, run

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(client, tmp_path, monkeypatch, capsys):
    def call(command):
        script, *options = command.split()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, "--server", client.address, *options])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return call


def test_amplitude_encoding(example):
    assert example("amplitude_encoding.py --samples 66000 --length 7").count("66,000 norms") == 2


def test_matrix_aggregates(example):
    assert example("matrix_aggregates.py --rows 42 --columns 666").count("match NumPy") == 2


def test_grouped_products(example):
    assert re.match(r"784 groups of 25 .*\n49 groups of 400 ", example("grouped_products.py"))


def test_kmeans(example, client):
    assert "the same centres" in example("kmeans.py --points 3000 --width 8 --centres 12")
    assert client.list() == []


def test_boost_digits(example):
    out = example("boost_digits.py --features 1000 --rounds 40")
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", out)[1]) > 96


@pytest.mark.parametrize("orientation", ["", "--terms-by-documents"])
def test_cluster_documents(example, server, tmp_path, orientation):
    downloads = server.calls("Get")
    assert "GFDL-1.2 is most like GFDL-1.3" in example(f"cluster_documents.py {orientation}")
    assert (tmp_path / "dendrogram.png").read_bytes().startswith(b"\x89PNG")
    assert server.calls("Get") == downloads


@pytest.mark.model
def test_semantic_search(example, tmp_path):
    licence = tmp_path / "GPL-3"
    licence.write_text(text := Path("/usr/share/common-licenses/GPL-3").read_text())
    out = example("semantic_search.py --top-k 1 GPL-3")
    assert re.search(r"for money\?\n.*You may charge any price", out)
    licence.write_text(text.replace("You may charge any price", "You may ask for any sum"))
    out = example("semantic_search.py --one-per-file GPL-3")
    assert re.search(
        r"(?s)embedding 1 of.*for money\?\n[^\n]*You may ask for any sum.*\n\nWho", out
    )


def test_grpcurl(client):
    need("grpcurl")
    reply = json.loads(run(EXAMPLES / "grpcurl/run.sh", client.address))
    assert reply["indices"]["ints"] == ["2", "1"]
    assert reply["scores"]["floats"] == pytest.approx([1, 0.8])


@pytest.mark.parametrize(
    ("language", "programs"),
    [("go", "go protoc-gen-go protoc-gen-go-grpc"), ("java", "javac grpc_java_plugin")],
    ids=["go", "java"],
)
def test_other_languages(client, language, programs):
    need("protoc", *programs.split())
    assert run(EXAMPLES / language / "run.sh", client.address) == "row 2: 1.00\nrow 1: 0.80\n"
