"""`willitfit release`: write hand-outs that need nothing but the notebook."""

import argparse
from pathlib import Path

from ..errors import WillItFitError
from .options import add_course, instructor_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labs", nargs="*", metavar="LAB", help="default: every lab")
    parser.add_argument("--out", type=Path, default=Path("release"), metavar="DIR", help="default: release")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; fail if a committed notebook is out of date"
    )
    add_course(parser)


def run(args: argparse.Namespace) -> int:
    with instructor_extra():
        from willitfit_grader import course
        from willitfit_grader.authoring import release

    for name in course.chosen_labs(args.course, args.labs):
        if not args.check:
            print(release.release(args.course, name, args.out))
        elif stale := release.stale_files(args.course, name):
            raise WillItFitError(f"{next(iter(stale))} is out of date: run `willitfit release {name}`")
    return 0
