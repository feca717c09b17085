"""Measures every layout under every recipe, and writes book/calculator/patterns.json."""

import itertools
import json
from collections.abc import Hashable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from . import patterns, probes, runs
from .patterns import Stretch

PATH = Path(__file__).parents[2] / "calculator" / "patterns.json"


def pattern_of(layout: probes.Layout, recipe: str, card: str) -> list[list[Stretch]]:
    """What happens once, and what happens again in every step."""
    sizes = probes.sizes_of(layout, recipe.split()[0])
    parts = []
    for layers in (probes.LAYERS, probes.LAYERS + layout.period):
        options = probes.options_of(recipe, card) + runs.ROOMY
        events = runs.measure(probes.config_of(layout, layers), options, record=True).events
        parts.append(patterns.divided(patterns.steps_of(events, sizes)))
    try:
        return [patterns.stretches_of(shallow, deeper) for shallow, deeper in zip(*parts, strict=True)]
    except ValueError as error:
        raise ValueError(f"{layout.name}, {recipe}, on {card}: {error}") from None


class Table(dict[Any, int]):
    """Numbers its entries, so that each is stored once."""

    def number_of(self, entry: Hashable) -> int:
        return self.setdefault(entry, len(self))


def packed(found: dict[str, list[list[Stretch]]]) -> dict[str, Any]:
    """A step is a size's number and a detail. A stretch is a text with one character for each step."""
    sizes, steps, stretches = Table(), Table(), Table()

    def number_of(stretch: Stretch) -> int:
        pairs = [(sizes.number_of(x.size), -1 - x.detail if x.is_free else x.detail) for x in stretch.steps]
        return stretches.number_of("".join(chr(ord("#") + steps.number_of(pair)) for pair in pairs))

    numbered = {
        name: [[(number_of(stretch), int(stretch.is_per_layer)) for stretch in part] for part in parts]
        for name, parts in found.items()
    }
    return {
        "versions": {name: version(name) for name in ("torch", "transformers", "peft", "bitsandbytes")},
        "probeLayers": probes.LAYERS,
        "periods": {layout.name: layout.period for layout in probes.LAYOUTS},
        "sizes": [(size.scale, size.factors) for size in sizes],
        "steps": list(steps),
        "stretches": list(stretches),
        "patterns": numbered,
    }


def main() -> None:
    runs.warm_up([layout.model_type for layout in probes.LAYOUTS])
    jobs = list(itertools.product(probes.LAYOUTS, probes.RECIPES, probes.CARD_OF_GENERATION.values()))
    generations = {card: major for major, card in probes.CARD_OF_GENERATION.items()}
    names = [f"{layout.name}, {recipe}, {generations[card]}" for layout, recipe, card in jobs]
    data = packed(dict(zip(names, runs.side_by_side(pattern_of, jobs), strict=True)))
    PATH.write_text(json.dumps(data, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")
