"""Prints the quality suite's table from saved runs, and fails if hostler falls short.

python -m tests.quality.report RUN.json...

The saved answers are judged anew. Of two answers to one task, that of the later file counts.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

from tests.quality.asking import request
from tests.quality.judging import Answer, judge
from tests.quality.tasks import KINDS, TASKS
from tests.quality.weights import MODELS

OURS, PEER = SERVERS = ("hostler", "llama-server")
_PERCENT_ENDING_NORMALLY = 95


def judged(records):
    """{(model, server): {task's name: verdict}}"""
    runs = defaultdict(dict)
    for (model, server, name), record in {
        (each["model"], each["server"], each["task"]): each for each in records
    }.items():
        if name not in TASKS or record["request"] != request(TASKS[name]):
            raise SystemExit(f"{name} has changed since {server} ran it on {model}. Run it again.")
        runs[model, server][name] = judge(TASKS[name], Answer(**record["answer"]))
    return dict(runs)


def score(verdicts, kinds=KINDS):
    """How many are right, and of how many."""
    return _share(
        [each.fault is None for name, each in verdicts.items() if TASKS[name].kind in kinds]
    )


def ending_normally(verdicts):
    return _share([each.ended_normally for each in verdicts.values() if each.is_schema_answer])


def valid(verdicts):
    ended = [each for each in verdicts.values() if each.is_schema_answer and each.ended_normally]
    return _share([each.is_valid for each in ended])


def calls_as_text(verdicts):
    return _share([each.has_call_as_text for name, each in verdicts.items() if TASKS[name].tools])


def _share(truths):
    return sum(truths), len(truths)


def table(runs):
    columns = [(model, server) for model in MODELS for server in SERVERS if (model, server) in runs]
    shares = {kind: [score(runs[column], [kind]) for column in columns] for kind in KINDS}
    for label, count in {
        "**All tasks**": score,
        "Schema answers that ended normally": ending_normally,
        "Of those, valid": valid,
        "Calls that came back as text": calls_as_text,
    }.items():
        shares[label] = [count(runs[column]) for column in columns]
    rows = [["Right answers", *(f"{MODELS[model].title}, {server}" for model, server in columns)]]
    rows.append(["---"] * len(rows[0]))
    for label, cells in shares.items():
        if any(whole for _, whole in cells):
            rows.append([label, *(f"{part}/{whole}" if whole else "" for part, whole in cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def shortfalls(runs):
    for model in MODELS:
        if (model, OURS) in runs:
            found = _shortfalls(runs[model, OURS], runs.get((model, PEER), {}))
            yield from (f"{MODELS[model].title}: {each}" for each in found)


def _shortfalls(ours, theirs):
    both = ours.keys() & theirs.keys()
    for kind in KINDS:
        right, peers = (
            score({name: run[name] for name in both}, [kind])[0] for run in (ours, theirs)
        )
        if right < peers:
            yield f"{OURS} has {right} right in {kind}, and {PEER} has {peers}"
    ended, answers = ending_normally(ours)
    if 100 * ended < _PERCENT_ENDING_NORMALLY * answers:
        yield f"only {ended} of {answers} schema answers ended normally"
    if invalid := ended - valid(ours)[0]:
        yield f"schema answers that ended normally and are invalid: {invalid}"
    if as_text := calls_as_text(ours)[0]:
        yield f"calls that came back as text: {as_text}"


def report(records):
    """Returns the exit status."""
    runs = judged(records)
    print(table(runs))
    found = list(shortfalls(runs))
    for shortfall in found:
        print(shortfall, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", type=Path, nargs="+", help="what run --json wrote")
    paths = parser.parse_args().runs
    sys.exit(report([record for path in paths for record in json.loads(path.read_text())]))
