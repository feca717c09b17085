"""What `card_limit.py` and `margin.py` share: rows of timm's tables, and `willitfit run` on their models."""

import argparse
import csv
import io
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from willitfit.run.job import Job
from willitfit.run.questions.settled_trials import SettledTrials
from willitfit.run.trials.trials import Origin, open_trials

FIRST_BATCH = 1024
_SCRIPT = Path(__file__).with_name("timm_job.py")


class Row(NamedTuple):
    name: str
    side: int
    batch: int

    def job(self, card: str, batch: int | str, *flags: str) -> Job:
        return Job(str(_SCRIPT), (self.name, str(self.side), str(batch), *flags), gpu=card, sizes_only=True)


def parser_for(description: str | None, count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--gpu", default="rtx4090")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=count, help="of families")
    return parser


def draw(table: Path, seed: int) -> list[Row]:
    """One row from each family, in a random order. A family is the letters that a name begins with.

    Rows that ran at the first batch are left out, since they never came near the card's limit.
    """
    families: dict[str, list[Row]] = {}
    try:
        with table.open(newline="") as file:
            for line in csv.DictReader(file):
                row = Row(line["model"], int(line["infer_img_size"]), int(line["infer_batch_size"]))
                if row.batch < FIRST_BATCH:
                    family = re.split("[^a-z]", row.name.removeprefix("tf_"))[0]
                    families.setdefault(family, []).append(row)
    except (OSError, KeyError, ValueError) as error:
        raise SystemExit(f"{table} is not one of timm's inference tables: {error!r}") from None
    rng = random.Random(seed)
    rows = [rng.choice(sorted(families[family])) for family in sorted(families)]
    rng.shuffle(rows)
    return rows


@contextmanager
def trials_of(job: Job) -> Iterator[SettledTrials]:
    """The runs that `willitfit run` itself makes, with the imports done once for all of them."""
    with open_trials(job, _SCRIPT.read_bytes(), Origin(), io.StringIO(), afresh=True) as trials:
        yield SettledTrials(trials)
