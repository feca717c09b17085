"""`willitfit verify`: test a lab's tests against right and wrong answers."""

import argparse
import itertools
from typing import Any

from ..errors import WillItFitError
from .options import add_course


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("labs", nargs="*", metavar="LAB", help="default: every lab")
    parser.add_argument("--gpu", metavar="CARD", help="use this virtual GPU, such as t4 or a100")
    parser.add_argument("--question", metavar="NAME", help="try the answers to this question alone")
    parser.add_argument(
        "--shuffle",
        type=int,
        metavar="SEED",
        help="try the answers in a random order, with other hidden sizes",
    )
    parser.add_argument(
        "--secrets",
        type=int,
        default=0,
        metavar="N",
        help="also try the reference answers with the hidden sizes of N other secrets",
    )
    parser.add_argument(
        "--variants", type=int, default=200, metavar="N", help="of a personal lab, to try (default: 200)"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show each answer, and what it was told")
    add_course(parser)


def run(args: argparse.Namespace) -> int:
    from willitfit_grader import course, keys, personal

    from ..device import setup

    for option, count in ("--variants", args.variants), ("--secrets", args.secrets):
        if count < 0:
            raise WillItFitError(f"{option} must be 0 or more")
    masters = [course.load_master(args.course, name) for name in course.chosen_labs(args.course, args.labs)]
    setup(args.gpu)
    from willitfit_grader.authoring import verify

    all_problems = 0
    for master in masters:
        problems = verify.layout_problems(master)
        right = wrong = 0
        own = keys.keys_of(args.course, master.name)
        options = {"seed": args.shuffle, "only": args.question, "traces": args.verbose}
        trials = verify.trials(master, **options, sizes_key=keys.sizes_key([own]) if own else "")
        for trial in itertools.chain(trials, verify.size_trials(master, args.question, args.secrets)):
            answer = trial.answer
            title = f"{answer.question}, {'right' if answer.right else 'wrong'} ({answer.description})"
            right += answer.right and trial.passed
            wrong += not answer.right and not trial.passed
            if trial.problem:
                problems.append(f"{title} {trial.problem}")
            if args.verbose:
                result = "review" if trial.verdict.review else "passed" if trial.passed else "failed"
                print(f"{result}  {title}  [{trial.cpu_seconds:.1f} CPU s]")
                if trial.verdict.review:
                    print(f"          {trial.verdict.review} ({trial.verdict.review_line})")
                for outcome in trial.outcomes if trial.passed else trial.outcomes[-1:]:
                    print(f"          {outcome.message}" + (f" ({outcome.cause})" if outcome.cause else ""))
        if personal.is_personal(master) and args.variants:
            problems += _problems_of_variants(master, args)
        for problem in problems:
            print(f"✗ {master.name}: {problem}")
        counts = f"{right} right answers passed, {wrong} wrong ones lost points, {len(problems)} problems"
        print(f"{'✗' if problems else '✓'} {master.name}: {counts}", flush=True)
        all_problems += len(problems)
    return 1 if all_problems else 0


def _problems_of_variants(master: Any, args: argparse.Namespace) -> list[str]:
    from willitfit_grader.authoring.verify_variants import VariantTrials

    first = (args.shuffle or 0) * args.variants
    trials, problems = VariantTrials(master, args.variants, first, args.question), []
    print(f"  {master.name}: trying {args.variants} variants", flush=True)
    for student, trial in trials:
        if trial.problem:
            problems.append(
                f"id {student}: {trial.answer.question} ({trial.answer.description}) {trial.problem}"
            )
    for text, too_seldom in trials.pasting():
        print(f"  {master.name}: {text}")
        if too_seldom:
            problems.append(f"{text}, and more than 95% have to fail")
    return problems
