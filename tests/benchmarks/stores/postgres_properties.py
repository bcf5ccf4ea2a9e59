"""Random trials under `restore`, judged by `pg_dump`.

python -m tests.benchmarks.stores.postgres_properties N [--seed S]

Each seed gives one schema and a few trials. A failure is printed with the seed, from which a run repeats it.
"""

import argparse
import itertools
import sys
import traceback
from collections import Counter

from tests.support.databases.postgres_examples import MODES, outcomes

DEPLOYMENTS = ("pg13", "pg18-owner", "pg", "pg13-owner", "pg18", "pg-owner")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=int, help="the number of trials")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--mode", choices=MODES, help="how trials get their baseline; by default each in turn")
    parser.add_argument("--verbose", action="store_true", help="print each refusal and each named difference")
    arguments, counts = parser.parse_args(), Counter()
    for seed in itertools.count(arguments.seed):
        if counts.total() >= arguments.examples:
            break
        try:
            mode = arguments.mode or MODES[(seed + seed // len(DEPLOYMENTS)) % len(MODES)]
            for outcome in outcomes(DEPLOYMENTS[seed % len(DEPLOYMENTS)], seed, mode):
                counts[outcome.partition(":")[0]] += 1
                if arguments.verbose and ":" in outcome:
                    print(f"seed {seed}: {outcome}", flush=True)
        except Exception:
            counts["FAILED"] += 1
            traceback.print_exc(limit=-2)
    print(f"{counts.total()} examples, seeds {arguments.seed} to {seed - 1}: {dict(counts)}")
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
