"""Run seeds until enough pulls have ended: python -m tests.simulation --pulls 1000000"""

import argparse
import itertools
import multiprocessing
import time
import traceback
from collections import Counter

from tests.simulation.fleet import simulate


def one(seed):
    try:
        world = simulate(seed)
    except Exception:
        return seed, traceback.format_exc(), 0, Counter()
    return seed, None, world.pulls, world.seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pulls", type=int, default=1_000_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one seed's every event")
    args = parser.parse_args()
    if args.replay is not None:
        print(f"fingerprint {simulate(args.replay, trace=print).fingerprint:08x}")
        return
    started, seeds, pulls, seen = time.monotonic(), itertools.count(args.first_seed), 0, Counter()
    with multiprocessing.Pool(args.processes) as pool:
        while pulls < args.pulls:
            batch = list(itertools.islice(seeds, 8 * args.processes))
            for seed, failure, ended, counts in pool.map(one, batch, chunksize=1):
                if failure:
                    raise SystemExit(f"{failure}\nseed {seed} failed; see it with --replay {seed}")
                pulls += ended
                seen += counts
            print(f"\r{pulls:,} pulls, seeds to {seed}", end="", flush=True)
    print(f"\nno violation in {time.monotonic() - started:.0f} s")
    for name, count in sorted(seen.items(), key=str):
        print(f"{count:>10,}  {name if isinstance(name, str) else ' '.join(name)}")


if __name__ == "__main__":
    main()
