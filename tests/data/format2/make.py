"""Writes the data folder beside this script. VECREDUCE_SERVER must be a server of format 2."""

from pathlib import Path

import numpy as np

import vecreduce
from support import Server

docs = np.arange(6000, dtype=np.float32).reshape(300, 20)
with Server(f"--data_dir={Path(__file__).parent}") as server:
    with vecreduce.Client(server.address) as client:
        client.put("docs", docs[:200])
        client.put("docs", docs[200:], append=True)
        client.put("named", np.eye(2, dtype=np.int8), columns=["a", "b"])
    server.process.terminate()
    server.process.wait()
