"""`willitfit grade`, sandbox on, must give stock `nbgrader autograde`'s scores 10 times as fast.

Both get the same cores. nbgrader grades one notebook at a time, so one copy of it runs on each core,
with an equal share of the class and a gradebook of its own.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from grading_class import COURSE, distinct_class, run, scores_in

from willitfit_grader.authoring.sample_class import write_class
from willitfit_grader.course import load_master

TARGET = 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=30)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--lab", default="how-deep")
    parser.add_argument("--course", type=Path, default=COURSE)
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[: args.cores]
    os.sched_setaffinity(0, cores)
    master = load_master(args.course, args.lab)
    students = list(distinct_class(master, args.size).items())
    with tempfile.TemporaryDirectory() as scratch:
        whole, *shares = (Path(scratch, str(number)) for number in range(len(cores) + 1))
        parts = [students, *(students[number :: len(cores)] for number in range(len(cores)))]
        for folder, part in zip([whole, *shares], parts, strict=True):
            shutil.copytree(master.path.parent, folder / "solutions" / args.lab)
            shutil.copy(args.course / "nbgrader_config.py", folder)
            write_class(master, dict(part), folder / "submitted")
        run(["nbgrader", "generate_assignment", args.lab], shares)
        ours = run(["willitfit", "grade", args.lab, "submitted", "--out", "out"], [whole])
        stock = run(["nbgrader", "autograde", args.lab], shares)
        run(["nbgrader", "export", "--to", "stock.csv"], shares)
        expected = {
            name: score
            for share in shares
            for name, score in scores_in(share / "stock.csv", "student_id").items()
        }
        scores = scores_in(whole / "out" / "grades.csv", "student")

    print(f"{args.size} submissions of {args.lab} on {len(cores)} cores, on a virtual GPU")
    for name, cost in (f"nbgrader autograde × {len(cores)}", stock), ("willitfit grade", ours):
        print(f"{name:<24}{cost.wall_seconds:7.1f} s  ({cost.cpu_seconds:.1f} s of CPU)")
    ratio = stock.wall_seconds / ours.wall_seconds
    different = {
        name: (score, scores.get(name)) for name, score in expected.items() if scores.get(name) != score
    }
    print(f"{ratio:.1f} times as fast (target {TARGET}); scores that differ: {different or 'none'}")
    return ratio < TARGET or bool(different) or len(expected) != args.size


if __name__ == "__main__":
    sys.exit(main())
