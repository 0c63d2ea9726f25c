"""A table as a plain dict, and seeded random writes and questions that a server must agree on."""

import operator
import random
import threading
import time

import numpy as np
import pytest

import vecreduce

WIDTH = 8
WORDS = ["", "acme", "bolt", "Zeta", "żuk", "a'; DROP TABLE x; --", "long " * 60]
# Small whole numbers and halves, so that every score and sum is exact and ties are common.
DRAW = {
    "vector": lambda rng: [float(rng.randint(-2, 2)) for _ in range(WIDTH)],
    "tenant": lambda rng: rng.choice(WORDS),
    "year": lambda rng: rng.choice([2019, 2020, 2021, 2022, -(2**40)]),
    "price": lambda rng: rng.randint(-6, 6) + 0.5,
    "open": lambda rng: rng.random() < 0.5,
    "seen": lambda rng: np.datetime64(rng.randint(-2, 2) * 86_400_000_001, "us"),
    "tags": lambda rng: rng.choices(WORDS, k=rng.randint(0, 3)),
}
COMPARISONS = {
    "$eq": operator.eq,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


def ordered(value):
    return value.encode() if isinstance(value, str) else value


def holds(value, op, operand):
    if op == "$exists":
        return (value is not None) == operand
    if op in ("$ne", "$nin"):
        return not holds(value, "$eq" if op == "$ne" else "$in", operand)
    if value is None:
        return False
    if op in ("$in", "$contains"):
        return value in operand if op == "$in" else operand in value
    return COMPARISONS[op](ordered(value), ordered(operand))


def matches(row, where):
    def one(key, test):
        if key == "$not":
            return not matches(row, test)
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(matches(row, part) for part in test)
        return all(holds(row.get(key), op, operand) for op, operand in test.items())

    return all(one(key, test) for key, test in (where or {}).items())


def plain(value):
    """A value that the client returned, as the model holds it."""
    if isinstance(value, np.ndarray):
        return None if value.dtype.kind == "f" and np.isnan(value).all() else value.tolist()
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else value
    return None if value != value else value


def rows_of(columns):
    """Returned columns as a list of rows, without the values that are missing."""
    rows = (
        zip(columns, map(plain, row), strict=True) for row in zip(*columns.values(), strict=True)
    )
    return [{name: value for name, value in row if value is not None} for row in rows]


class Model:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.rows = {}  # by id, in the order of their last writing
        self.columns = set()  # those that have had a value
        self.ids = [f"id{i}" if i else "" for i in range(120)] if seed % 2 else [*range(-9, 111)]

    def where(self, depth=0):
        rng = self.rng
        if depth < 2 and rng.random() < 0.4:
            if rng.random() < 0.3:
                return {"$not": self.where(depth + 1)}
            parts = [self.where(depth + 1) for _ in range(rng.randint(1, 3))]
            return {rng.choice(["$and", "$or"]): parts}
        name = rng.choice(sorted(self.columns))
        if name == "vector" or rng.random() < 0.1:
            return {name: {"$exists": rng.random() < 0.7}}
        if name == "tags":
            return {name: {"$contains": rng.choice(WORDS)}}
        draw = DRAW.get(name, lambda rng: rng.choice(self.ids))
        op = rng.choice(["$eq", "$ne", "$in", "$nin", *([] if name == "open" else COMPARISONS)])
        return {name: {op: [draw(rng), draw(rng)] if op in ("$in", "$nin") else draw(rng)}}

    def maybe_where(self):
        return self.where() if self.rng.random() < 0.7 else None

    def select(self, where, *needed):
        rows = self.rows.values()
        return [row for row in rows if matches(row, where) and all(name in row for name in needed)]

    def block(self, ids):
        names = self.rng.sample(sorted(DRAW), self.rng.randint(0, len(DRAW)))
        gaps = self.rng.choice([0, 0, 0.3, 1])
        return {"id": ids} | {
            name: [None if self.rng.random() < gaps else DRAW[name](self.rng) for _ in ids]
            for name in names
        }

    def next_write(self):
        """A function that makes a write on a server, and the rows and columns that it leaves."""
        rng, rows, kind = self.rng, dict(self.rows), self.rng.random()
        if self.columns and kind < 0.02:
            return lambda table: table.drop(), {}, set()
        if self.columns and kind < 0.2:
            ids = rng.choices(self.ids, k=20) if rng.random() < 0.6 else None
            where = self.where() if ids is None or rng.random() < 0.3 else None
            dead = [row["id"] for row in self.select(where) if ids is None or row["id"] in ids]

            def delete(table):
                assert table.delete(ids, where=where) == len(dead)

            return delete, {id: row for id, row in rows.items() if id not in dead}, self.columns

        updates = bool(rows) and kind < 0.45
        block = self.block(rng.choices([*rows] if updates else self.ids, k=rng.choice([1, 5, 60])))
        columns = set(self.columns)
        for values in zip(*block.values(), strict=True):
            old = rows.pop(values[0], {})
            row = (old if updates else {}) | dict(zip(block, values, strict=True))
            rows[values[0]] = {name: value for name, value in row.items() if value is not None}
            columns |= set(rows[values[0]])

        def write(table):
            assert (table.update if updates else table.upsert)(block).rows == len(rows)

        return write, rows, columns

    def write(self, table):
        write, self.rows, self.columns = self.next_write()
        write(table)

    def ask(self, client, table):
        if not self.columns:
            with pytest.raises(vecreduce.NotFoundError):
                table.count()
            return
        where = self.maybe_where()
        assert table.count(where) == len(self.select(where)), where
        self.rng.choice([self.get_pages, self.get_ids])(table, self.maybe_where())
        if "vector" in self.columns:
            self.search(client, table, self.maybe_where())
        if {"tenant", "price", "year"} <= self.columns:
            self.group(client, table, self.maybe_where())

    def get_pages(self, table, where):
        found, token, limit = [], None, self.rng.choice([None, 7, 40])
        while True:
            page = table.get(where=where, limit=limit, page_token=token)
            found += rows_of(page)
            if not (token := page.next_page_token):
                break
            assert len(page["id"]) == limit
        assert found == self.select(where), where

    def get_ids(self, table, where):
        ids = self.rng.choices(self.ids, k=15)
        wanted = [self.rows[id] for id in ids if id in self.rows and matches(self.rows[id], where)]
        assert rows_of(table.get(ids, where=where)) == wanted, where

    def search(self, client, table, where):
        query, k = DRAW["vector"](self.rng), self.rng.choice([1, 4, 30])
        group_by = self.rng.choice([None, *sorted({"tenant", "year"} & self.columns)])
        returned = sorted(self.columns - {"id"})
        best, groups = [], set()
        rows = self.select(where, "vector", group_by or "id")
        for row in sorted(rows, key=lambda row: -np.dot(row["vector"], query)):
            if len(best) < k and row[group_by or "id"] not in groups:
                groups.add(row[group_by or "id"])
                best.append(row)
        found = client.similarity(
            [query], table["vector"], "dot", top_k=k, where=where, group_by=group_by,
            columns=returned,
        )  # fmt: skip
        got = {"id": found.ids[0]} | {name: found.columns[name][0] for name in returned}
        assert rows_of(got) == best + [{}] * (k - len(best)), (where, group_by)
        assert [*found.scores[0][: len(best)]] == [np.dot(row["vector"], query) for row in best]

    def group(self, client, table, where):
        key, groups = self.rng.choice(["tenant", "year"]), {}
        for row in self.select(where, key, "price"):
            groups.setdefault(row[key], []).append(row)
        keys = sorted(groups, key=ordered)
        found = client.reduce_by_key(table["price"], table[key], ["sum", "argmax"], where=where)
        assert [*found.keys] == keys, where
        assert [*found.aggregates["sum"]] == [sum(r["price"] for r in groups[k]) for k in keys]
        dearest = [max(groups[k], key=lambda row: row["price"])["id"] for k in keys]
        assert [*found.ids["argmax"]] == dearest


def check_against_model(start_server, seed, lives=3, steps=40):
    """`start_server()` gives a Server on the same stored data each time. Each ends by kill -9."""
    model = Model(seed)
    in_doubt = None  # what the write that the last kill met would leave
    for _ in range(lives + 1):
        with start_server() as server, vecreduce.Client(server.address) as client:
            table = client.table(f"model{seed}")
            exists = any(info.name == table.name for info in client.tables())
            held = rows_of(table.get()) if exists else None
            if in_doubt:
                version, rows, columns = in_doubt
                if (table.info().version if exists else None) != version:
                    model.rows, model.columns = rows, columns
            assert held == ([*model.rows.values()] if model.columns else None)
            for _ in range(steps):
                model.write(table)
                model.ask(client, table)
            in_doubt = kill_during_write(server, client, table, model)


def kill_during_write(server, client, table, model):
    """Gives nothing if the write was acknowledged: the model then has it, and so must the disk."""
    version = table.info().version if model.columns else None
    write, rows, columns = model.next_write()
    acknowledged = threading.Event()

    def attempt():
        try:
            write(table)
            acknowledged.set()
        except (vecreduce.Error, ValueError):  # a closed client raises the second
            pass

    writer = threading.Thread(target=attempt)
    writer.start()
    time.sleep(model.rng.random() / 100)
    server.process.kill()
    server.process.wait()
    client.close()
    writer.join()
    if not acknowledged.is_set():
        return version, rows, columns
    model.rows, model.columns = rows, columns
    return None
