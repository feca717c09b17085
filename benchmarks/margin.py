"""Is a value that `willitfit run --largest` calls safe really safe? docs/fidelity.md has the results.

Near the limit, a card with slightly less memory makes the allocator give its cache back at another moment.
Every block after that lies elsewhere, so the job can fail with several GiB to spare. This finds the safe
batch size of one model from each family in a table of timm's, and runs it on a card that is smaller by up to
what the margin allows for CUDA's context. None may fail. Only the names and image sizes come from the table.

    python benchmarks/margin.py TABLE.csv
"""

import random
import statistics
import sys
from dataclasses import replace

from timm_table import draw, parser_for, trials_of

from willitfit import CARDS
from willitfit.run.questions.largest import PLACE, filled, find_largest
from willitfit.run.report.margin import CONTEXT_BYTES
from willitfit.units import MiB

SMALLER_CARDS = 4
KINDS = ((), ("--cudnn-benchmark",), ("--train",))


def main() -> int:
    parser = parser_for(__doc__, count=24)
    args = parser.parse_args()
    card, rng = CARDS[args.gpu], random.Random(args.seed)
    if not card.context_from:
        parser.error(f"the context of {args.gpu} is known, so its margin allows for no smaller card")
    rows = draw(args.table, args.seed)[: args.count]
    shares, unsafe = [], 0
    with trials_of(rows[0].job(args.gpu, 1)) as trials:
        for number, row in enumerate(rows):
            job = row.job(args.gpu, PLACE, *KINDS[number % len(KINDS)])
            found = find_largest(job, trials, None).largest
            assert found
            if not (found.value and found.safe_value):
                print(f"{job.command}: {found.verdict}", flush=True)
                continue
            safe = replace(job, arguments=filled(job, found.safe_value))
            cuts = rng.sample(range(2, CONTEXT_BYTES // MiB, 2), SMALLER_CARDS)
            runs = trials.run_all(
                {f"{cut} MiB less": replace(safe, memory=card.total_bytes - cut * MiB) for cut in cuts}
            )
            failed = [label for label, run in runs.items() if not run.fits]
            shares.append(found.safe_value / found.value)
            unsafe += bool(failed)
            outcome = f"FAILS with {', '.join(failed)}" if failed else "fits on each smaller card"
            print(f"{' '.join(safe.arguments)}, where the largest is {found.value}: {outcome}", flush=True)
    print(
        f"\nOf {len(shares)} safe batch sizes, {unsafe} failed on a smaller virtual {args.gpu}. "
        f"The median one is {statistics.median(shares):.0%} of the largest that fits."
    )
    return bool(unsafe)


if __name__ == "__main__":
    sys.exit(main())
