"""Each group's sum, maximum and its position in a product of two arrays that is never stored."""

import argparse

import numpy as np

import vecreduce

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server", default="127.0.0.1:50051")
args = parser.parse_args()

a, b = np.random.default_rng(0).random((2, 19_600), np.float32)

with vecreduce.Client(args.server) as client:
    left = client.put("example.left", a, ttl=60)
    right = client.put("example.right", b, ttl=60)
    for size in (25, 400):
        # Weights are multiplied in as the elements are read, and a reshape is only a view.
        sums = client.reduce_by_key(left, group_size=size, weights=right).values
        best = client.argmax(left.reshape(-1, size), weights=right.reshape(-1, size))

        product = (a * b).reshape(-1, size)
        np.testing.assert_allclose(sums, product.sum(axis=1, dtype=np.float64), rtol=2e-6)
        np.testing.assert_array_equal(best.values, product.max(axis=1))
        np.testing.assert_array_equal(best.indices, product.argmax(axis=1))
        print(
            f"{len(sums)} groups of {size} match NumPy; the first sums to {sums[0]:.3f},"
            f" and has its maximum {best.values[0]:.3f} at {best.indices[0]}"
        )
