"""Run torch's catalogues through the bridge, and print what is right, refused and wrong.

Each entry's result is a file, written when the entry ends, so a run resumes where it stopped.
"""

import argparse
import collections
import fnmatch
import gc
import json
import pathlib
import random
import sys
import time
import traceback

import jax
import torch

from conformance import report
from conformance.run import run_entry


def parse():
    parser = argparse.ArgumentParser("conformance", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="entries to run afresh, such as 'linalg.*' or nn.LSTM")
    add("--slice", type=int, metavar="N", help="run N entries afresh, chosen by the seed")
    add("--again", choices=report.VERDICTS, help="run afresh the entries that had this verdict")
    add("--part", default="1/1", metavar="I/N", help="run only this share, beside other processes")
    add("--seed", type=int, default=0, help="decides the samples and their values")
    add("--results", type=pathlib.Path, default="build/conformance", help="the folder for results")
    add("--report", action="store_true", help="run nothing, and print the results so far")
    add("--list", choices=[*report.VERDICTS[:-1], "skipped"], action="append", default=[])
    add("--most", type=int, default=1, help="how many cases to list for each entry and column")
    return parser.parse_args()


def read(folder):
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def choose(names, done, options):
    """The entries that the table is to cover, and those of them that must run."""
    if options.names:
        chosen = [n for n in names if any(fnmatch.fnmatchcase(n, p) for p in options.names)]
    elif options.slice:
        chosen = random.Random(options.seed).sample(names, options.slice)
    elif options.again:
        return names, report.names_with(done, options.again)
    else:
        return names, [name for name in names if name not in done]
    return chosen, chosen


def run(name, make_cases, seed, path):
    # If the entry kills the process, this stays, and the next run goes on past it.
    record = {"columns": {}, "skipped": {}, "seconds": 0}
    path.write_text(json.dumps(record | {"unfinished": "the process ended during it"}))
    start = time.process_time()
    try:
        verdicts, record["skipped"] = run_entry(make_cases, seed)
        for column, found in verdicts.items():
            record["columns"][column] = {v: collections.Counter(found[v]) for v in found}
    except KeyboardInterrupt:
        path.unlink()
        raise
    except Exception:
        record["unfinished"] = traceback.format_exc()
    record["seconds"] = time.process_time() - start
    path.write_text(json.dumps(record, indent=1))
    worst = next((v for v in report.VERDICTS if report.names_with({name: record}, v)), "left out")
    print(f"{name:<50}{worst:<20}{record['seconds']:5.1f} s", flush=True)


def main():
    options = parse()
    folder = options.results / f"torch-{torch.__version__}-seed-{options.seed}"
    folder.mkdir(parents=True, exist_ok=True)
    records = read(folder)
    if not options.report:
        from conformance import catalogue  # It takes seconds to import.

        entries = catalogue.entries()
        covered, pending = choose(list(entries), records, options)
        if not covered:
            sys.exit(f"No entry is called {' or '.join(options.names)}.")
        part, parts = map(int, options.part.split("/"))
        share = set(list(entries)[part - 1 :: parts])
        jax.config.update("jax_platforms", "cpu")
        torch.set_num_threads(1)
        gc.freeze()
        for name in filter(share.__contains__, pending):
            run(name, entries[name], options.seed, folder / f"{name}.json")
            jax.clear_caches()
        records = {name: record for name, record in read(folder).items() if name in covered}
    print(report.table(records))
    for kind in dict.fromkeys([*options.list, "wrong"]):
        if kind == "skipped":
            print(report.skips(records))
        else:
            print(report.listing(records, kind, options.most))
    return bool(report.names_with(records, "wrong"))


sys.exit(main())
