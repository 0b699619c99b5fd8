"""`loadtest memory` beside what vLLM logged for the same models. Run: python benchmarks/memory.py

The target is 5% on the KV tokens, wherever the pool is over 10 GiB.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from loadtest.cli.memory import main as memory
from tests.memory.models import H100, LOGGED, write


def main() -> int:
    print("| Model | Weights, GiB | Logged | Pool, GiB | KV tokens | Logged | Error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    missed = False
    for name, shape, stored, flags, weights_gib, tokens in LOGGED:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), shape, stored)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                memory([folder, *f"{H100} {flags} --json".split()])
        found = json.loads(printed.getvalue())
        error, pool_gib = found["kv_cache_tokens"] / tokens - 1, found["kv_cache_bytes"] / 2**30
        missed |= pool_gib > 10 and abs(error) > 0.05
        print(
            f"| {name} | {found['weights_bytes'] / 2**30:.2f} | {weights_gib:.2f} | {pool_gib:.1f} "
            f"| {found['kv_cache_tokens']:,} | {tokens:,} | {error:+.1%} |"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
