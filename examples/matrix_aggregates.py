"""Every operator over a whole matrix and along each axis, row-major and column-major."""

import argparse
from typing import Any

import numpy as np

import vecreduce

OPERATORS: dict[Any, Any] = {
    "sum": np.sum,
    "mean": np.mean,
    "min": np.min,
    "max": np.max,
    "product": np.prod,
    "count_nonzero": np.count_nonzero,
    "variance": np.var,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server", default="127.0.0.1:50051")
parser.add_argument("--rows", type=int, default=2048)
parser.add_argument("--columns", type=int, default=666)
args = parser.parse_args()

# Near 1, so that products stay in range and the variance is small beside the mean.
matrix = np.random.default_rng(0).normal(1, 1e-3, (args.rows, args.columns)).astype(np.float32)
exact = matrix.astype(np.float64)

with vecreduce.Client(args.server) as client:
    for order, data in (("row-major", matrix), ("column-major", np.asfortranarray(matrix))):
        for op, reference in OPERATORS.items():
            for axis in (None, 0, 1):
                values = client.reduce(data, op, axis=axis).values
                tolerance = 1e-3 if op == "product" else 1e-5  # each factor adds its rounding
                np.testing.assert_allclose(values, reference(exact, axis=axis), rtol=tolerance)
        print(f"{order}: {len(OPERATORS)} operators match NumPy, whole and along each axis")

    total = float(client.reduce(matrix, axis=None).values[0])

running = float(np.cumsum(matrix)[-1])
print(f"error of the sum: {abs(total - exact.sum()):.2g}", end="; ")
print(f"of a plain float32 loop: {abs(running - exact.sum()):.2g}")
