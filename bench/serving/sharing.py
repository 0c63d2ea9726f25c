"""Measures a quiet namespace's latency beside a flood from many connections, and prints JSON.

The peer is the same flood in the quiet caller's own namespace, where only connections take turns.
"""

import argparse
import json
import tempfile
from pathlib import Path

from programs import Json, Load, flags, serving

BIN = Path(__file__).resolve().parents[2] / "build/bin"
TOKENS = "quiet write namespace=quiet\nflood write namespace=flood\n"


def cases(corpus_rows: int) -> dict[str, tuple[Json, Json]]:
    """The quiet caller's calls and the flood's."""
    search = {"op": "similarity", "corpus_rows": corpus_rows, "dtype": "float16"}
    return {
        "searches beside searches": (search, {**search, "rows": 16}),
        "small calls beside small calls": ({"op": "normalize"}, {"op": "normalize"}),
        "small calls beside heavier ones": (
            {"op": "reduce"},
            {"op": "reduce", "rows": corpus_rows // 10, "input": "resident"},
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=BIN, help="the folder of the programs")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seconds", type=float, default=5, help="for each measurement")
    parser.add_argument("--rate", type=float, default=200, help="the quiet one's calls a second")
    parser.add_argument("--connections", type=int, default=64, help="of the flood")
    parser.add_argument("--in_flight", type=int, default=512, help="of the flood")
    parser.add_argument("--corpus_rows", type=int, default=100_000)
    args = parser.parse_args()
    load = Load(args.bin / "vecreduce-load", args.seconds)
    pressure = {"connections": args.connections, "in_flight": args.in_flight}
    results = []
    with tempfile.NamedTemporaryFile("w") as tokens:
        tokens.write(TOKENS)
        tokens.flush()
        options = {"backend": args.backend, "listen": "127.0.0.1:0", "metrics_listen": ""}
        options |= {"in_memory": True, "token_file": tokens.name}
        with serving([args.bin / "vecreduce-server", *flags(options)]) as server:
            for name, (calls, flood) in cases(args.corpus_rows).items():
                quiet = {**calls, "token": "quiet", "rate": args.rate, "connections": 1}
                result = {"case": name, "alone": load.run(server, quiet)["latency_ms"]}
                for where, token in (("other_namespace", "flood"), ("same_namespace", "quiet")):
                    with load.beside(server, {**flood, **pressure, "token": token}) as busy:
                        result[where] = load.run(server, quiet)["latency_ms"]
                    result[where]["flood_calls_per_second"] = busy["calls_per_second"]
                    result[where]["flood_p99"] = busy["latency_ms"]["p99"]
                results.append(result)
    setup = {**pressure, "rate": args.rate, "corpus_rows": args.corpus_rows}
    print(json.dumps({"backend": server.announced["backend"], **setup, "ms": results}, indent=1))


if __name__ == "__main__":
    main()
