"""Amplitude encoding: each sample becomes a unit vector, and its norm is kept to undo that."""

import argparse

import numpy as np

import vecreduce

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server", default="127.0.0.1:50051")
parser.add_argument("--samples", type=int, default=100_000)
parser.add_argument("--length", type=int, default=255)
args = parser.parse_args()

rng = np.random.default_rng(0)
with vecreduce.Client(args.server) as client:
    for dtype, tolerance in ((np.float32, 2e-6), (np.float64, 1e-14)):
        samples = rng.normal(size=(args.samples, args.length)).astype(dtype)

        result = client.normalize(samples)  # sent in pieces, however many samples there are

        norms = np.linalg.norm(samples.astype(np.float64), axis=1)
        np.testing.assert_allclose(result.norms, norms, rtol=tolerance)
        np.testing.assert_allclose(result.normalized, samples / norms[:, None], rtol=tolerance)
        worst = abs(result.norms / norms - 1).max()
        print(f"{samples.dtype}: {len(norms):,} norms match NumPy, to {worst:.1e} at worst")
