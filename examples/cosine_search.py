"""Find a row's nearest neighbours by cosine similarity, in a file that need not fit in memory.

    python examples/cosine_search.py embeddings.npy --row 7
    python examples/cosine_search.py           # on random float16 rows, in a temporary file

The file holds one embedding a row. It is mapped read-only, and normalized a block at a time into
one float32 buffer, so the conversion from float16 or int8 costs no pass of its own.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import xnorm


def search(embeddings, query, count=5, block_rows=4096):
    """The rows most like the query, best first, and their cosines. A zero row has cosine 0."""
    query = xnorm.l2_normalize(query, dtype=np.float32)
    buffer = np.empty((block_rows, embeddings.shape[1]), np.float32)
    rows, cosines = np.empty(0, np.int64), np.empty(0, np.float32)
    for start in range(0, len(embeddings), block_rows):
        block = embeddings[start : start + block_rows]
        unit = xnorm.l2_normalize(block, out=buffer[: len(block)])
        rows = np.concatenate([rows, np.arange(start, start + len(block))])
        cosines = np.concatenate([cosines, unit @ query])
        best = np.argsort(-cosines, kind="stable")[:count]
        rows, cosines = rows[best], cosines[best]
    return rows, cosines


def report(path, row):
    embeddings = np.load(path, mmap_mode="r")
    for found, cosine in zip(*search(embeddings, embeddings[row]), strict=True):
        print(f"row {found}: {cosine:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path, help="a .npy file of shape (rows, width)")
    parser.add_argument("--row", type=int, default=0, help="the row to use as the query")
    arguments = parser.parse_args()
    if arguments.path:
        report(arguments.path, arguments.row)
    else:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "embeddings.npy")
            np.save(path, np.random.default_rng(0).normal(size=(20_000, 128)).astype(np.float16))
            report(path, arguments.row)
