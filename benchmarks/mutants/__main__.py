"""Compiles mutants of the idioms to native code, and compares their results with eager PyTorch's.

python -m benchmarks.mutants --count 10000   # until that many distinct ones have run
python -m benchmarks.mutants NUMBER ...      # prints these, and compiles them as one bundle
"""

import argparse
import gc
import logging
import sys
import time
import warnings
from collections import Counter

from benchmarks.mutants.campaign import (
    CRASHED,
    GENERIC,
    IDIOM,
    INVALID,
    REFUSED,
    WRONG,
    Verdict,
    check,
    eager_case,
    run,
)
from benchmarks.mutants.programs import IDIOMS, mutant

OUTCOMES = (IDIOM, GENERIC, REFUSED, WRONG, CRASHED, INVALID)
# Mutants are sorted within a round, so a longer one bundles more that are alike.
ROUND = 5000


def show(verdict: Verdict) -> None:
    print(f"# {verdict.mutant.number}: {verdict.outcome} {verdict.detail}\n{verdict.mutant.source}\n", flush=True)


def rerun(numbers: list[int]) -> list[Verdict]:
    cases = {x: eager_case(x) for x in map(mutant, numbers)}
    valid = list(filter(None, cases.values()))
    verdicts = [Verdict(x, INVALID) for x, case in cases.items() if not case] + (check(valid) if valid else [])
    for verdict in verdicts:
        show(verdict)
    return verdicts


def campaign(first: int, count: int) -> list[Verdict]:
    verdicts, seen, start, missing, began = [], set(), first, count, time.perf_counter()
    while missing:
        numbers = range(start, start := start + min(missing, ROUND))
        for verdict in run(numbers, seen):
            verdicts.append(verdict)
            missing -= verdict.outcome != INVALID
            if verdict.outcome in (WRONG, CRASHED):
                show(verdict)
            elif verdict.outcome != INVALID and missing % 250 == 0:
                print(f"{count - missing} run in {time.perf_counter() - began:.0f} s", file=sys.stderr, flush=True)
    print(f"Numbers {first} to {start - 1}, in {time.process_time():.0f} s of CPU time.\n")
    print(f"| Idiom | {' | '.join(OUTCOMES)} |\n|{'---|' * (1 + len(OUTCOMES))}")
    for idiom in (*IDIOMS, "All"):
        counts = Counter(x.outcome for x in verdicts if idiom in (x.mutant.idiom, "All"))
        print(f"| {idiom} | {' | '.join(f'{counts[outcome]:,}' for outcome in OUTCOMES)} |")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("numbers", nargs="*", type=int)
    parser.add_argument("--count", type=int, default=500, help="how many distinct, valid mutants to run")
    parser.add_argument("--first", type=int, default=0, help="the number to start from")
    parser.add_argument("--verbose", action="store_true", help="name each bundle first, in case native code crashes")
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be 1 or more")
    if options.verbose:
        logging.basicConfig(format="%(message)s")
        logging.getLogger(__package__).setLevel(logging.INFO)
    warnings.simplefilter("ignore")
    # The collector would otherwise scan all of torch again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    verdicts = rerun(options.numbers) if options.numbers else campaign(options.first, options.count)
    sys.exit(any(verdict.outcome in (WRONG, CRASHED) for verdict in verdicts))


if __name__ == "__main__":
    main()
