"""`willitfit new`: start a lab of your own."""

import argparse

from .options import add_course, instructor_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("lab", metavar="LAB", help="the new lab's name, such as my-lab")
    add_course(parser)


def run(args: argparse.Namespace) -> int:
    with instructor_extra():
        from willitfit_grader.authoring import new_lab

    text = new_lab.new_lab(args.course, args.lab)
    print(f"Edit {text} and {text.with_name('answers.py')}. After each edit, run:")
    print(f"    willitfit release {args.lab} && willitfit verify {args.lab}")
    return 0
