"""`willitfit explain`: reads an out-of-memory message on stdin and says what it means."""

import argparse
import codecs
import dataclasses
import json
import sys

from ..tools.explain import explain
from ..tools.oom_messages import MAX_CHARACTERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the figures and the diagnosis as JSON")
    parser.epilog = "The message is read from stdin: python train.py 2>&1 | willitfit explain"


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell redirects
        return data.decode("utf-16", "replace")
    return data.decode("utf-8", "replace")


def run(args: argparse.Namespace) -> int:
    if sys.stdin.isatty():
        print("Paste the message, then press Ctrl-D.", file=sys.stderr)
    data = sys.stdin.buffer.read(MAX_CHARACTERS + 1)
    # One character for each byte, so that input past the limit is refused and not read in part.
    diagnosis = explain(data.decode("latin-1") if len(data) > MAX_CHARACTERS else _decode(data))
    print(json.dumps(dataclasses.asdict(diagnosis), indent=2) if args.json else diagnosis)
    return 0
