"""A table with every type of column, and the same rows in plain Python to check answers against."""

import datetime
import operator

import grpc
import numpy as np

from vecreduce.v1 import reduction_pb2

WIDTH = 12
TEXTS = ["", "a", "ab", "b", "Z", "é", "z", "日本", "\U0001f600", "\uff5e"]
INTEGERS = [0, 1, -1, 2020, 2021, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)]
NUMBERS = [0.0, -0.0, 0.5, 1.0, -1.0, 2020.5, 2.0**53, 2.0**63, -(2.0**63), 5e-324, np.inf, -np.inf]
TIMES = [
    datetime.datetime(1969, 12, 31, 23, 59, 59, 999_999),
    datetime.datetime(1970, 1, 1),
    datetime.datetime(2026, 3, 1),
    datetime.datetime(2026, 3, 1, 12, 30),
]
POOLS = {
    "text": TEXTS,
    "integer": INTEGERS,
    "number": NUMBERS,
    "flag": [False, True],
    "time": TIMES,
    "tags": [[], ["a"], ["b", "é"], ["", "a", "a", "z"]],
}
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def pick(rng, values):
    return values[rng.integers(len(values))]


class Sample:
    """`rows` has the live rows by id, in the order of their writing."""

    def __init__(self, client, name, count, seed=1):
        self.table, self.rows = client.table(name), {}
        rng = np.random.default_rng(seed)
        self.upsert([self._row(rng, i) for i in range(count)])
        self.upsert([self._row(rng, i) for i in rng.permutation(count)[: count // 10]])
        gone = [f"r{i}" for i in rng.permutation(count)[: count // 20]]
        self.table.delete(ids=gone)
        for each in gone:
            del self.rows[each]

    @staticmethod
    def _row(rng, number):
        row = {name: pick(rng, pool) for name, pool in POOLS.items()}
        row |= {"vector": rng.standard_normal(WIDTH, np.float32), "price": rng.random()}
        row = {name: None if rng.random() < 0.15 else value for name, value in row.items()}
        return {"id": f"r{number}", "year": int(rng.integers(2015, 2027)), **row}

    def upsert(self, rows):
        self.table.upsert(rows)
        for row in rows:
            self.rows.pop(row["id"], None)
            self.rows[row["id"]] = row

    def view(self, where, *columns):
        """The ids of the rows that a call on these columns sees, and an array of each column."""
        rows = [row for row in self.rows.values() if matches(row, where or {})]
        rows = [row for row in rows if all(row[name] is not None for name in columns)]
        arrays = [np.array([row[name] for row in rows]) for name in columns]
        return np.array([row["id"] for row in rows], object), *arrays


def matches(row, where):
    return all(_holds(row, key, value) for key, value in where.items())


def _holds(row, key, wanted):
    if key == "$and":
        return all(matches(row, each) for each in wanted)
    if key == "$or":
        return any(matches(row, each) for each in wanted)
    if key == "$not":
        return not matches(row, wanted)
    tests = wanted if isinstance(wanted, dict) else {"$eq": wanted}
    return all(_passes(row[key], name, operand) for name, operand in tests.items())


def _passes(value, name, operand):
    """Python compares integers with floats exactly, and text by code points, as UTF-8 sorts."""
    if name == "$exists":
        return (value is not None) == operand
    if name in ("$eq", "$ne"):
        return (value is not None and value == operand) == (name == "$eq")
    if name in ("$in", "$nin"):
        return (value is not None and value in operand) == (name == "$in")
    if name == "$contains":
        return value is not None and operand in value
    return value is not None and _ORDERS[name](value, operand)


def random_condition(rng, depth=3):
    if depth > 0 and rng.random() < 0.6:
        how = pick(rng, ["$and", "$or", "$or", "$not"])
        members = [random_condition(rng, depth - 1) for _ in range(rng.integers(1, 3) + 1)]
        return {how: members[0] if how == "$not" else members}
    column = pick(rng, [*POOLS, "id", "vector"])
    if column == "vector" or rng.random() < 0.1:
        return {column: {"$exists": bool(rng.integers(2))}}
    if column == "tags":
        return {column: {"$contains": pick(rng, [*TEXTS, "absent"])}}
    operands = {
        "id": ["r1", "r10", "r5", "r", "s"],
        "text": [*TEXTS, "aa", "absent"],
        "integer": [*INTEGERS, *NUMBERS, 1e300],
        "number": [*NUMBERS, *INTEGERS],
    }.get(column) or POOLS[column]
    tests = {}
    for name in rng.choice(["$eq", "$ne", "$in", "$nin", *_ORDERS], rng.integers(1, 3), False):
        several = [pick(rng, operands) for _ in range(rng.integers(6))]
        tests[str(name)] = several if name in ("$in", "$nin") else pick(rng, operands)
    return {column: tests}


def call(server, request):
    """Sends a message as it is, past the client's own checks."""
    name = type(request).__name__.removesuffix("Request")
    with grpc.insecure_channel(server.address) as channel:
        method = channel.unary_unary(f"/vecreduce.v1.ReductionService/{name}")
        reply = method(request.SerializeToString(), timeout=60)
    return getattr(reduction_pb2, f"{name}Response").FromString(reply)
