"""Runs `willitfit model` on settings that the calculator was not built from, for its tests to compare with.

There are two sets. The first is drawn at random. The second has the largest batch that the calculator
calls safe, since that is where a wrong green would be.
"""

import json
import random
import shutil
from pathlib import Path
from typing import Any

from coursebook import calculator
from playwright.sync_api import sync_playwright

from . import probes, runs

ROOT = Path(__file__).parents[3]
PATH = ROOT / "tests" / "site" / "calculator_runs.json"
SEED, RANDOM_COUNT, EDGE_COUNT = 1, 50, 30
Choice = dict[str, Any]


def draw(rng: random.Random, data: dict[str, Any]) -> Choice:
    name = rng.choice(list(data["models"]))
    task = rng.choice(list(data["precisions"]))
    longest = data["models"][name]["config"].get("n_positions", 8192)
    return {
        "model": name,
        "task": task,
        "precision": rng.choice(data["precisions"][task]),
        "checkpointing": task in ("train", "lora") and rng.random() < 0.5,
        "rank": rng.choice([8, 16, 64]),
        "batch": rng.choice([1, 1, 2, 3, 4, 8, 16, 32]),
        "length": min(longest, rng.choice([128, 300, 512, 1000, 2048, 4096, 8192])),
        "card": rng.choice(list(data["cards"])),
    }


def at_the_edge(rng: random.Random, data: dict[str, Any]) -> list[Choice]:
    found: list[Choice] = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_script_tag(content=calculator.data_script())
        for name in calculator.LIBRARY:
            page.add_script_tag(path=ROOT / "book" / "_static" / name)
        while len(found) < EDGE_COUNT:
            choice = draw(rng, data)
            config = data["models"][choice["model"]]["config"]
            safe_batch = (
                "([config, choice]) => calculatorModel.safeBatch(calculatorModel.read(config), choice)"
            )
            if batch := page.evaluate(safe_batch, [config, choice]):
                found.append(choice | {"batch": batch})
    return found


def check(config: dict[str, Any], choice: Choice) -> dict[str, Any]:
    recipe = f"{choice['task']} {choice['precision']}{' checkpointing' if choice['checkpointing'] else ''}"
    options = probes.options_of(recipe, choice["card"], choice["batch"], choice["length"], choice["rank"])
    run = runs.measure(config, options).run
    fits = run.outcome != "out of memory"
    whole = run if fits else runs.measure(config, options + runs.ROOMY).run
    return {"choice": choice, "fits": fits, "peak_bytes": whole.peak_allocated_bytes}


def main() -> None:
    rng, data = random.Random(SEED), calculator.data()
    sets = {"random": [draw(rng, data) for _ in range(RANDOM_COUNT)], "edge": at_the_edge(rng, data)}
    runs.warm_up([layout.model_type for layout in probes.LAYOUTS])
    lines = []
    for name, choices in sets.items():
        jobs = [(data["models"][choice["model"]]["config"], choice) for choice in choices]
        lines += [json.dumps({"set": name} | result) for result in runs.side_by_side(check, jobs)]
    PATH.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")
