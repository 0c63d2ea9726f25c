"""Boosts a detector for one handwritten digit, from features that compare pixels.

The images stay on the server. Each round sends the samples' weights, and gets back every feature's
weighted error. The data are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak).
"""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import vecreduce

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--server", default="127.0.0.1:50051")
parser.add_argument("--digit", type=int, default=3, choices=range(10))
parser.add_argument("--features", type=int, default=10_000)
parser.add_argument("--rounds", type=int, default=100)
args = parser.parse_args()

rng = np.random.default_rng(0)
digits = load_digits()
images, wanted = digits.data.astype(np.uint8), digits.target == args.digit
train, test = np.split(rng.permutation(len(images)), [1200])
high, low = rng.integers(0, 64, (2, args.features, 2))


def fires(rows: NDArray[Any], features: int | slice) -> Any:
    """Whether both `high` pixels have more ink than both `low` ones."""
    return images[rows][:, high[features]].min(-1) > images[rows][:, low[features]].max(-1)


weights = np.full(len(train), 1 / len(train))
votes = np.zeros(len(test))
with vecreduce.Client(args.server) as client:
    inputs = {"samples": images[train], "high": high, "low": low, "labels": wanted[train]}
    held = {name: client.put(f"example.{name}", data, ttl=60) for name, data in inputs.items()}
    for step in range(args.rounds):
        errors = client.score_features(
            held["samples"], held["high"], held["low"], labels=held["labels"], weights=weights
        ).errors
        if step in (0, args.rounds - 1):
            mistakes = fires(train, slice(None)) != wanted[train, None]
            np.testing.assert_allclose(errors, weights @ mistakes, atol=1e-12)

        # AdaBoost. A feature that is mostly wrong is as useful, and gets a negative vote.
        best = int(abs(errors - 0.5).argmax())
        vote = np.log((1 - errors[best]) / errors[best]) / 2
        weights *= np.exp(np.where(fires(train, best) == wanted[train], -vote, vote))
        weights /= weights.sum()
        votes += np.where(fires(test, best), vote, -vote)

right = (votes > 0) == wanted[test]
print(f"the errors of {args.features:,} features match NumPy")
print(f"held-out accuracy: {right.mean():.1%} of {len(test)} images", end=" ")
print(f"(always answering no: {1 - wanted[test].mean():.1%})")
print(f"found {right[wanted[test]].sum()} of the {wanted[test].sum()} images of a {args.digit}")
