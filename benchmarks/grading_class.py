"""What the grading benchmarks share: a class of distinct submissions, and a measured run of a command."""

import csv
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from willitfit_grader.authoring.sample_class import solved
from willitfit_grader.authoring.trial_answers import load_answers, reference
from willitfit_grader.course import Master

COURSE = Path(__file__).parents[1]
WRONG_SHARE = 0.2  # of answers; about two students in three then get at least one wrong


def distinct_class(master: Master, size: int) -> dict[str, dict[str, str]]:
    """Each student draws every answer from the lab's right and wrong ones, and no two notebooks are equal."""
    draw, students = random.Random(0), {}
    answers = [*load_answers(master), *map(reference, master.questions)]
    for number in range(size):
        students[f"student{number:04}"] = own = solved(master)
        for question in master.questions:
            right = draw.random() >= WRONG_SHARE
            pool = [
                answer for answer in answers if answer.question == question.name and answer.right == right
            ]
            own[question.name] = f"{draw.choice(pool).source}\n\nSTUDENT = {number}"
    return students


@dataclass
class Cost:
    wall_seconds: float
    cpu_seconds: float
    own_ram_bytes: int  # the peak of the command's own process
    tree_ram_bytes: int  # the peak of it and all that it starts, shared pages counted once


def run(command: list, folder: Path, *, watch_ram: bool = False) -> Cost:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    environment = {"WILLITFIT_GPU": "t4", **os.environ, "OMP_NUM_THREADS": "1"}
    words = [sys.executable, "-m", *map(str, command)]
    started, cpu_before, own_bytes, tree_bytes = time.perf_counter(), cpu_seconds(), 0, 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)
        while watch_ram and process.poll() is None:
            try:
                root = psutil.Process(process.pid)
                own_bytes = max(own_bytes, root.memory_info().rss)
                tree = [root, *root.children(recursive=True)]
                tree_bytes = max(tree_bytes, sum(member.memory_full_info().pss for member in tree))
            except psutil.Error:
                continue  # a kernel ended while it was being read
            time.sleep(1)
        if process.wait():
            log.seek(0)
            sys.exit(f"{' '.join(words[2:])} failed:\n{log.read()[-2000:]}")
    return Cost(time.perf_counter() - started, cpu_seconds() - cpu_before, own_bytes, tree_bytes)


def scores_in(path: Path, student_column: str) -> dict[str, float | None]:
    with path.open(newline="", encoding="utf-8") as table:
        return {
            row[student_column]: float(row["score"]) if row["score"] else None
            for row in csv.DictReader(table)
        }
