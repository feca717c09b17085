"""Replays a calibration file on a virtual card like the one that it was recorded on."""

import dataclasses

from ..virtual.cards import CARDS, Card, choose_card
from .comparison import Comparison
from .jobs import Ended, Job, run_jobs
from .records import Machine, Record, Result


def matching_card(machine: Machine) -> Card:
    """A virtual card with the recorded one's architecture and size, and as much of it in use."""
    known = [card for card in CARDS.values() if (card.major, card.minor) == (machine.major, machine.minor)]
    # cuDNN also goes by a card's cache and clocks, which a record does not have.
    known.sort(key=lambda card: (card.name != machine.card_name, abs(card.sm_count - machine.sm_count)))
    like = known[0] if known else Card("", machine.major, machine.minor, 0, 0, 0)
    # A context grows as kernels load, and ours stands for a grown one. More than that was someone else's.
    context_bytes = max(machine.used_bytes, like.context_bytes)
    card = dataclasses.replace(
        like, name=machine.card_name, sm_count=machine.sm_count, context_bytes=context_bytes
    )
    return choose_card(card, machine.total_bytes)


def replay_record(record: Record, jobs: list[Job]) -> Comparison:
    """Run again those of `jobs` that the record has results of."""
    comparison = Comparison()
    recorded = {(result.kind, result.name) for result in record.results}
    wanted = [job for job in jobs if (job.kind, job.name) in recorded]
    results: dict[tuple[str, ...], Result] = {}
    for message in run_jobs(wanted, matching_card(record.machine)):
        if not isinstance(message, Ended):
            results[message.key] = message
        elif message.problem:
            comparison.problems[message.name] = message.problem
    for result in record.results:
        if result.key in results:
            comparison.add(result, results[result.key])
        elif result.name not in comparison.problems:
            comparison.changed.append(result.title)
    return comparison
