"""The tables of a run, in Markdown."""

import collections

from conformance.columns import COLUMNS

# From the worst. An entry counts under the worst verdict of any of its comparisons.
VERDICTS = ("wrong", "refused", "as wrong as torch", "undecided", "right")


def table(records):
    lines = [
        "| Transformation | Right | Undecided | As wrong as torch | Refused | Wrong | Comparisons |"
    ]
    lines.append("|---|--:|--:|--:|--:|--:|--:|")
    for column in COLUMNS:
        found = [r["columns"][column.name] for r in records.values() if column.name in r["columns"]]
        worst = collections.Counter(next(filter(entry.get, VERDICTS)) for entry in found)
        total = sum(sum(counts.values()) for entry in found for counts in entry.values())
        numbers = [*(worst[verdict] for verdict in reversed(VERDICTS)), total]
        lines.append(f"| `{column.name}` | {' | '.join(f'{n:,}' for n in numbers)} |")
    ran = sum(bool(record["columns"]) for record in records.values())
    seconds = sum(record["seconds"] for record in records.values())
    lines.append(f"\n{ran} of {len(records)} entries ran, in {seconds:.0f} s of CPU time.")
    return "\n".join(lines)


def names_with(records, verdict):
    """An entry that did not finish counts as wrong."""
    return [
        name
        for name, record in records.items()
        if any(verdict in entry for entry in record["columns"].values())
        or (verdict == "wrong" and "unfinished" in record)
    ]


def listing(records, verdict, most):
    """Each entry that has this verdict, with at most `most` descriptions and their columns."""
    lines = []
    for name in names_with(records, verdict):
        columns = collections.defaultdict(list)
        for column, entry in records[name]["columns"].items():
            for description in list(entry.get(verdict, ()))[:most]:
                columns[description].append(column)
        lines.append(f"{name}: {records[name].get('unfinished', verdict)}")
        lines += [f"  {', '.join(where)}: {description}" for description, where in columns.items()]
    return "\n".join(lines)


def skips(records):
    names = collections.defaultdict(list)
    for name, record in records.items():
        for reason, count in record["skipped"].items():
            names[reason].append(f"{name} ({count if record['columns'] else 'all'})")
    return "\n".join(f"Left out, since {reason}: {', '.join(names[reason])}" for reason in names)
