"""`willitfit grade`, sandbox on, must give stock `nbgrader autograde`'s scores 10 times as fast.

The target is on what an instructor waits for: each command as it comes, on the same cores. nbgrader grades
one notebook at a time and we use every core, so the ratio of CPU time is printed too.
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
# Our hidden sizes come from a secret, which stock nbgrader lacks, and they decide how long an answer runs.
# So that both sides do the same work, the copy of the lab takes the middle of each range.
MIDDLE_SIZE = "(lambda low, high, step=1: low + (high - low) // step // 2 * step)("


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=30)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--lab", default="how-deep")
    parser.add_argument("--course", type=Path, default=COURSE)
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[: args.cores]
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lab_folder = load_master(args.course, args.lab).path.parent
        text = shutil.copytree(lab_folder, folder / "solutions" / args.lab) / f"{args.lab}.py"
        text.write_text(text.read_text("utf-8").replace("lab.secret_size(", MIDDLE_SIZE), "utf-8")
        shutil.copy(args.course / "nbgrader_config.py", folder)
        run(["willitfit", "release", args.lab], folder)
        master = load_master(folder, args.lab)
        write_class(master, distinct_class(master, args.size), folder / "submitted")
        run(["nbgrader", "generate_assignment", "--force", args.lab], folder)
        ours = run(["willitfit", "grade", args.lab, "submitted", "--out", "out"], folder)
        stock = run(["nbgrader", "autograde", args.lab], folder)
        run(["nbgrader", "export", "--to", "stock.csv"], folder)
        expected = scores_in(folder / "stock.csv", "student_id")
        scores = scores_in(folder / "out" / "grades.csv", "student")

    print(f"{args.size} submissions of {args.lab} on {len(cores)} cores, on a virtual GPU")
    for name, cost in ("nbgrader autograde", stock), ("willitfit grade", ours):
        print(f"{name:<24}{cost.wall_seconds:7.1f} s  ({cost.cpu_seconds:.1f} s of CPU)")
    ratio = stock.wall_seconds / ours.wall_seconds
    print(f"{stock.cpu_seconds / ours.cpu_seconds:.1f} times as fast core for core, by CPU time")
    different = {
        name: (score, scores.get(name)) for name, score in expected.items() if scores.get(name) != score
    }
    print(
        f"{ratio:.1f} times as fast by the clock (target {TARGET}); scores that differ: {different or 'none'}"
    )
    return ratio < TARGET or bool(different) or len(expected) != args.size


if __name__ == "__main__":
    sys.exit(main())
