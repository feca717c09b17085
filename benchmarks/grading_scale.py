"""Ten times the class: the time per submission and the grader's RAM may grow by 20% at most."""

import argparse
import sys
import tempfile
from pathlib import Path

from grading_class import COURSE, distinct_class, run, scores_in

from willitfit import MiB
from willitfit_grader.authoring.sample_class import write_class
from willitfit_grader.course import load_master

MOST_GROWTH = 1.2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[150, 1500])
    parser.add_argument("--lab", default="how-deep")
    parser.add_argument("--course", type=Path, default=COURSE)
    args = parser.parse_args()
    master, figures = load_master(args.course, args.lab), []
    print(f"{'submissions':>12}{'s each':>12}{'CPU s each':>12}{'grader MiB':>12}{'in all MiB':>12}")
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_class(master, distinct_class(master, size), folder / "submitted")
            command = [
                "willitfit",
                "grade",
                args.lab,
                "submitted",
                "--out",
                "out",
                "--course",
                args.course.resolve(),
            ]
            cost = run(command, folder, watch_ram=True)
            scores = scores_in(folder / "out" / "grades.csv", "student")
        if len(scores) != size or None in scores.values():
            sys.exit(f"not all of the {size} submissions were graded")
        times = [cost.wall_seconds / size, cost.cpu_seconds / size]
        figures.append([*times, cost.own_ram_bytes / MiB, cost.tree_ram_bytes / MiB])
        print(f"{size:>12}" + "".join(f"{figure:12.2f}" for figure in figures[-1]), flush=True)
    growth = [large / small for small, large in zip(*figures, strict=True)]
    print(f"{'ratio':>12}" + "".join(f"{ratio:12.2f}" for ratio in growth) + f"  (at most {MOST_GROWTH})")
    return max(growth) > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main())
