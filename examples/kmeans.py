"""k-means on points that stay on the server, with the same centres on every run."""

import argparse
import time

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.vq import vq

import vecreduce

Matrix = NDArray[np.float32]


def kmeans(
    client: vecreduce.Client, points: vecreduce.Resident, centres: Matrix, max_steps: int
) -> tuple[Matrix, int]:
    """The centres once they stop moving, and the steps taken. Only centres cross the network."""
    kept = {"indices": "example.labels", "scores": "example.distances"}
    for step in range(1, max_steps + 1):
        nearest = client.similarity(points, centres, "squared_euclidean", top_k=1, store=kept)
        groups = client.reduce_by_key(points, nearest.indices, "mean", num_groups=len(centres))
        moved = np.where(groups.counts[:, None] > 0, groups.values, centres)
        if np.array_equal(moved, centres):
            return centres, step
        centres = moved
    raise SystemExit(f"the centres were still moving after {max_steps} steps; raise --max-steps")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server", default="127.0.0.1:50051")
parser.add_argument("--points", type=int, default=50_000)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--centres", type=int, default=64)
parser.add_argument("--max-steps", type=int, default=1000)
args = parser.parse_args()

rng = np.random.default_rng(0)
blobs = 4 * rng.standard_normal((args.centres, args.width), np.float32)
x = rng.choice(blobs, args.points) + rng.standard_normal((args.points, args.width), np.float32)
start = rng.choice(x, args.centres, replace=False)

runs = []
with vecreduce.Client(args.server) as client:
    # The search is exact and so are the sums, so not even the order of the points changes a bit.
    for order, rows in (("in order", x), ("shuffled", rng.permutation(x))):
        points = client.put("example.points", rows, ttl=600)
        began = time.perf_counter()
        centres, steps = kmeans(client, points, start, args.max_steps)
        print(f"{order}: {steps} steps of {(time.perf_counter() - began) / steps * 1e3:.1f} ms")
        runs.append(centres)
    labels = client.get("example.labels").ravel()
    for name in ("points", "labels", "distances"):
        client.delete(f"example.{name}")

np.testing.assert_array_equal(runs[0], runs[1])

# Each point has its nearest centre, and each centre is the mean of its points.
exact = rows.astype(np.float64)
distances = np.linalg.norm(exact - centres[labels], axis=1)
np.testing.assert_allclose(distances, vq(exact, centres)[1], rtol=1e-5, atol=1e-5)
for label in np.unique(labels):
    np.testing.assert_allclose(centres[label], exact[labels == label].mean(axis=0), rtol=1e-6)
print(
    f"both runs found the same centres, with a mean squared distance of {np.mean(distances**2):.3f}"
)
