"""Top-5 search in a store of 100,000 entries. docs/memory.md holds the results."""

import argparse
import random
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

import agentrl_wb as wb

QUERIES = 200


def prose(rng: random.Random) -> Iterator[str]:
    """Sentences of 8 to 30 words, from 30,000 with the frequencies of Zipf's law."""
    words, totals = [f"w{rank}" for rank in range(30_000)], list(accumulate(1 / rank for rank in range(1, 30_001)))
    while True:
        yield " ".join(rng.choices(words, cum_weights=totals, k=rng.randint(8, 30)))


def facts(rng: random.Random) -> Iterator[str]:
    """One template and about 80 words, so that no word is rare: the hard case for keywords."""
    while True:
        name, thing, place, day = (f"{kind}{rng.randrange(20)}" for kind in ("name", "thing", "place", "day"))
        yield f"On {day}, {name} left the {thing} in the {place}."


class Noise:
    """Vectors as wide as all-MiniLM-L6-v2's, whose values do not change the time of a search. It times itself."""

    seconds = 0.0

    def __call__(self, texts: list[str]) -> np.ndarray:
        began = time.perf_counter()
        rows = [np.random.default_rng(zlib.crc32(text.encode())).standard_normal(384, "float32") for text in texts]
        self.seconds += time.perf_counter() - began
        return np.array(rows)


def measure(source: Callable[[random.Random], Iterator[str]], size: int, path: Path) -> None:
    sentences, noise = source(random.Random(0)), Noise()
    with (store := wb.stores.MemoryStore(path)).transaction():
        for text in islice(sentences, size):
            store.add(text)
    queries = list(islice(sentences, QUERIES + 1))
    for search in ("keyword", "embedding", "both"):
        with wb.stores.MemoryStore(path, search=search, embedder=None if search == "keyword" else noise) as store:
            times = []
            for query in queries:
                began = time.perf_counter() - noise.seconds
                assert len(store.search(query, 5)) == 5
                times.append(1000 * (time.perf_counter() - noise.seconds - began))
        median, slow = np.percentile(times[1:], [50, 95])
        print(
            f"| {source.__name__} | {search} | {median:.1f} ms | {slow:.1f} ms | {times[0] / 1000:.2f} s |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    size = parser.parse_args().entries
    print("| Texts | Search | Median | 95th percentile | First search |\n|---|---|---|---|---|")
    for source in (prose, facts):
        with tempfile.TemporaryDirectory() as folder:
            measure(source, size, Path(folder) / "store.sqlite")


if __name__ == "__main__":
    main()
