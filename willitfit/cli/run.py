"""`willitfit run`: run an unmodified script, and report whether it fits."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

from .. import device
from ..errors import WillItFitError
from ..run import advice, pages, script
from ..run.report import make_report
from ..run.watcher import Watcher

_FILES = {
    "json": "write the report as JSON",
    "html": "write the report as a page, with the timeline",
    "snapshot": "write a snapshot for PyTorch's memory viewer",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        metavar="CARD",
        help="use this virtual card: t4, l4, a100 or h100 (default: the real GPU if there is one, else t4)",
    )
    parser.add_argument("--memory", metavar="SIZE", help="give the virtual card this much, such as 80GiB")
    parser.add_argument(
        "--sizes-only", action="store_true", help="on a virtual card, skip the arithmetic: far faster"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="stop after N optimizer steps; 2 is enough")
    for name, summary in _FILES.items():
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=summary)
    # One argument for both, because argparse would drop a `--` that follows the script's name.
    parser.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file, then its own arguments"
    )


def run(args: argparse.Namespace) -> int:
    path, *arguments = args.script[1:] if args.script[0] == "--" else args.script
    source = script.read_script(path)
    if args.steps is not None and args.steps < 1:
        raise WillItFitError(f"--steps takes a positive number, not {args.steps}")
    device.setup(args.gpu, args.memory, quiet=True)
    files = _claim_files(args, Path(path))
    library_path, stderr = sys.path[:], os.dup(2)  # the script may change or close its own

    def finish(ending: script.Ending) -> None:
        os._exit = exit_at_once
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        script_path, sys.path = sys.path, library_path  # its folder may hold an html.py, say
        try:
            _publish([path, *arguments], ending, watcher, files, stderr)
        finally:
            sys.path = script_path

    def report_and_exit(status: int = 0) -> None:
        try:
            if watcher.in_own_process():
                finish(script.Ending(status, SystemExit(status) if status else None))
        finally:
            exit_at_once(status)

    watcher = Watcher(args.steps, files.get("snapshot"), report_and_exit)
    watcher.arm()
    exit_at_once = os._exit
    # A script that leaves by this door runs no `finally` of ours.
    os._exit = report_and_exit  # type: ignore[assignment]
    with device.sizes_only() if args.sizes_only else contextlib.nullcontext():
        ending = script.run_as_main(source, path, arguments)
        if watcher.in_own_process():
            if ending.error is None:
                script.wait_for_threads()
            finish(ending)
    return ending.exit_status


def _claim_files(args: argparse.Namespace, script_path: Path) -> dict[str, Path]:
    """Fail now, not after an hour's run, and leave no older report to be taken for this one."""
    files = {name: path.absolute() for name in _FILES if (path := getattr(args, name))}
    for name, path in files.items():
        if path.suffix == ".py" or path.resolve() == script_path.resolve():
            raise WillItFitError(f"--{name} {path.name} would overwrite a script: give the report's own name")
    if len({path.resolve() for path in files.values()}) < len(files):
        raise WillItFitError("--json, --html and --snapshot each need a file of their own")
    for name, path in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
        except OSError as error:
            raise WillItFitError(f"--{name}: cannot write {path}: {error.strerror}") from None
    return files


def _publish(
    command: list[str], ending: script.Ending, watcher: Watcher, files: dict[str, Path], stderr: int
) -> None:
    watcher.stop()
    report = make_report(command, ending, watcher)
    report.advice = advice.advise(report, watcher.timeline)
    if "snapshot" in files and not watcher.timeline:
        report.notes.append("Nothing was recorded, so the snapshot file is empty.")
    with open(stderr, "w", encoding="utf-8", errors="replace") as stream:
        stream.write(pages.as_text(report))
    if "json" in files:
        files["json"].write_text(json.dumps(report.as_json(), indent=1) + "\n", encoding="utf-8")
    if "html" in files:
        files["html"].write_text(pages.as_html(report, watcher.timeline), encoding="utf-8", errors="replace")
