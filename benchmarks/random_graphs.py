"""Check each class's promise on many random graphs, and count how often each rule fires.

`tests.fuzz.generator.generate(seed).model` is the graph of a seed.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.harness import print_setting, print_table
from qwright.rewrite.rules import all_rules
from tests.fuzz.checker import GENERATOR, check_seed, combined

PROCESSES = 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds, start = range(options.first_seed, options.first_seed + options.graphs), time.monotonic()
    print_setting("onnx")
    # Unlike a Pool, an executor fails rather than hangs when a runtime crashes its process.
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        each = list(pool.map(check_seed, seeds, chunksize=25))
    total = combined(each)

    rows = [
        (r.name, r.fidelity, total.firings[r.name], sum(r.name in one.firings for one in each))
        for r in all_rules()
    ]
    print_table(("rule", "class", "firings", "graphs"), rows)
    for violation in total.violations:
        print(violation)
    invalid = sum(violation.check == GENERATOR for violation in total.violations)
    silent = sum(not firings for _, _, firings, _ in rows)
    print(
        f"{len(seeds)} graphs in {time.monotonic() - start:.0f} s: "
        f"{len(total.violations) - invalid} violations, {invalid} graphs invalid or not runnable, "
        f"{silent} rules never fired"
    )
    return 1 if total.violations or silent else 0


if __name__ == "__main__":
    sys.exit(main())
