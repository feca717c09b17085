"""The calculator, against runs of `willitfit model` that it was not built from."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from coursebook import calculator
from playwright.sync_api import expect

RUNS = json.loads(Path(__file__).with_name("calculator_runs.json").read_bytes())
DATA = calculator.data()
ANSWER = "(x) => calculatorModel.answer(calculatorModel.read(CALCULATOR_DATA.models[x.model].config), x)"
# Sizes that no listed model has.
PASTED = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 6,
    "hidden_size": 1280,
    "intermediate_size": 3456,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "vocab_size": 50000,
}


@pytest.fixture
def form(tab):
    tab.goto("book/calculator.html")
    return tab.locator("#calculator")


def choose(form, **choices):
    for name, value in choices.items():
        field = form.locator(f"[name={name}]")
        is_typed = name in ("batch", "length", "rank", "config")
        field.fill(str(value)) if is_typed else field.select_option(value=value)


def peak_bytes(form):
    return int(form.get_attribute("data-peak-bytes"))


def test_its_peaks_are_within_5_percent_and_its_verdicts_are_never_wrong(tab, form):
    assert sum(run["set"] == "random" for run in RUNS) == 50
    assert 10 < sum(run["fits"] for run in RUNS) < len(RUNS) - 10
    for run in RUNS:
        answer = tab.evaluate(ANSWER, run["choice"])
        assert answer["peakBytes"] == pytest.approx(run["peak_bytes"], rel=0.05), run
        assert answer["verdict"] in ("tight", "fits" if run["fits"] else "no"), run
        assert answer["verdict"] == "fits" or run["set"] != "edge", "run `make calculator`"


def test_a_fit_that_depends_on_the_order_of_addresses_is_tight(tab, form):
    """Its replay fits with rising addresses, and not with falling ones, as Linux gives them."""
    choice = {"model": "Qwen/Qwen2.5-3B", "task": "qlora", "precision": "4bit", "rank": 16, "length": 128}
    answer = tab.evaluate(ANSWER, choice | {"batch": 241, "card": "h100-sxm"})
    assert answer["verdict"] == "tight" and answer["peakBytes"] < 0.85 * answer["roomBytes"]


def test_the_data_is_from_the_pinned_libraries(root):
    pinned = (root / "requirements.txt").read_text() + (root / "tests" / "run" / "libraries.txt").read_text()
    for name, version in DATA["versions"].items():
        assert f"{name}=={version.partition('+')[0]}\n" in pinned, "run `make calculator`"


def test_the_command_that_it_shows_confirms_its_answer_for_a_pasted_model(form, tmp_path):
    choose(form, model="", config=json.dumps(PASTED), task="lora", batch=3, length=700, rank=8, card="l4")
    expect(form.get_by_role("status")).to_contain_text("It fits.")
    (tmp_path / "my-model").mkdir()
    (tmp_path / "my-model" / "config.json").write_text(json.dumps(PASTED))
    words = shlex.split(form.locator(".check pre").inner_text())
    subprocess.run([sys.executable, "-m", *words, "--json", "report.json"], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert peak_bytes(form) == pytest.approx(report["peak_allocated_bytes"], rel=0.05)


def test_every_listed_model_has_a_measured_pattern_for_every_choice(tab, form):
    verdicts = tab.evaluate("""() => {
      const { models, precisions } = CALCULATOR_DATA;
      return Object.values(models).flatMap(({ config }) => Object.keys(precisions).map((task) => {
        const shallow = { ...config, num_hidden_layers: 2, n_layer: 2 };
        const choice = { task, precision: precisions[task][0], batch: 1, rank: 8, card: "h200" };
        choice.length = config.n_positions ?? 4096;
        return calculatorModel.answer(calculatorModel.read(shallow), choice).verdict;
      }));
    }""")
    assert len(verdicts) == 4 * len(DATA["models"]) and "estimate" not in verdicts


@pytest.mark.parametrize("change", [{"model_type": "olmo2"}, {"hidden_act": "relu2"}, {"head_dim": 100}])
def test_a_model_that_was_not_measured_is_an_estimate_and_never_green(form, change):
    choose(form, model="", config=json.dumps(PASTED | change))
    expect(form.get_by_role("status")).to_contain_text("only an estimate")
    assert form.locator(".verdict").get_attribute("data-verdict") == "estimate"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Paste the file"),
        ('{"model_type": "llama",', "not valid JSON"),
        ("null", "model_type"),
        (json.dumps(PASTED | {"hidden_size": "<b>big</b>"}), '"hidden_size" is not a positive whole number'),
        (json.dumps(PASTED | {"vocab_size": None}), 'no "vocab_size"'),
        (json.dumps(PASTED | {"num_local_experts": 8}), "mixtures of experts"),
        (json.dumps(PASTED | {"architectures": ["BertForMaskedLM"]}), "single decoder"),
        (json.dumps(PASTED | {"quantization_config": {"bits": 4}}), "stored quantized"),
        (json.dumps(PASTED | {"num_hidden_layers": 10**6}), "2 to 200 layers"),
    ],
)
def test_a_file_that_it_cannot_use_gets_the_cause_and_no_figure(form, text, words):
    choose(form, model="", config=text)
    expect(form.get_by_role("status")).to_contain_text(words)
    expect(form.locator(".result")).to_be_hidden()


def test_the_verdict_follows_the_batch_and_the_card(form):
    verdict = form.get_by_role("status")
    choose(form, model="openai-community/gpt2", task="train", length=1024, batch=24, card="t4")
    expect(verdict).to_contain_text("It does not fit")
    bar, card = (form.locator(part).bounding_box() for part in (".stack", ".stack .card-size"))
    assert card["width"] < 0.8 * bar["width"]
    expect(form.locator(".largest")).to_contain_text("Largest safe batch")
    (safe,) = map(int, re.findall(r"\d+", form.locator(".largest").inner_text()))
    for batch, words in [(safe, "It fits."), (safe + 1, "It is tight.")]:
        choose(form, batch=batch)
        expect(verdict).to_contain_text(words)
    choose(form, batch=24, card="a100-80gb")
    expect(verdict).to_contain_text("It fits.")
    expect(form.locator(".stack[role=img]")).to_have_attribute(
        "aria-label", re.compile(r"activations [\d.]+ GiB")
    )
    choose(form, length=1025)
    expect(verdict).to_contain_text("at most 1024 tokens")


@pytest.mark.parametrize("batch", ["", "0", "-4", "2.5", "1e99"])
def test_a_bad_batch_size_gets_no_verdict(form, batch):
    choose(form, batch=batch)
    expect(form.get_by_role("status")).to_contain_text("Give a whole number")
    expect(form.locator(".result")).to_be_hidden()
    choose(form, batch=8)
    expect(form.locator(".result")).to_be_visible()


def test_it_works_as_a_file_with_no_server(browser, site):
    page = browser.new_page()
    page.goto((site / "book" / "calculator.html").as_uri())
    expect(page.locator("#calculator .verdict")).to_contain_text("tensors peak at about")
    page.close()


def test_it_fits_a_phone_and_a_finger(tab, form):
    tab.set_viewport_size({"width": 320, "height": 640})
    choose(form, batch=100_000)
    for field in form.locator("select, input, .stack").all():
        box = field.bounding_box()
        assert box["x"] + box["width"] <= 320
        assert box["height"] >= 38
    form.get_by_label("Batch").press("Enter")
    assert "?" not in tab.url
