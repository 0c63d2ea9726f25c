"""What the kernels compile to on a card that the other tests do not have."""

import re

import pytest

from support import ROOT, need, run


def test_bulk_copies_do_not_call_the_driver_on_sm_120(tmp_path):
    """The driver sets gigabytes of the card's memory aside for kernels that call it."""
    need("nvcc", "readelf")
    if "compute_120" not in run("nvcc", "--list-gpu-arch"):
        pytest.skip("this CUDA Toolkit cannot compile for sm_120")
    options = ["-std=c++20", "--expt-relaxed-constexpr", f"-I{ROOT}", "-arch=sm_120", "-cubin"]
    source = ROOT / "kernels/reduce/cuda/segmented.cu"
    run("nvcc", *options, "--keep", source, "-o", "kernels.cubin", cwd=tmp_path)
    assert "cp.async.bulk.shared" in (tmp_path / "segmented.ptx").read_text()
    symbols = run("readelf", "--syms", "--wide", tmp_path / "kernels.cubin")
    assert re.findall(r"FUNC .* UND (\S+)", symbols) == []
