"""The questions that take several runs. Each answer is held to plain runs of the script."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from willitfit import CARDS
from willitfit.run.execute import imports

GiB = 2**30
TAKE = """
import sys, torch
n = int(sys.argv[1].removeprefix("--size="))
{check}
kept = torch.empty({size}, dtype=torch.uint8, device="cuda")
"""


def largest(run, size, *options, check=""):
    return run(TAKE.format(size=size, check=check), "--largest", *options, arguments=["--size={}"])


@pytest.mark.parametrize(
    ("size", "check", "expected"),
    [
        ("n * 2**26", "", 231),  # a T4 has 14,794 MiB after its context
        pytest.param("n * n * 2**16", "assert n > 1", 486, marks=pytest.mark.slow),
        pytest.param("n * 2**26", "assert n % 8 == 0", 224, marks=pytest.mark.slow),
    ],
    ids=["linear", "quadratic, from 2", "multiples of 8"],
)
def test_the_largest_value_fits_and_the_next_does_not(run, size, check, expected):
    ran = largest(run, size, check=check)
    fits = {each["value"]: each["fits"] for each in ran.report["search"]}
    assert (ran.status, ran.report["largest"], fits[expected]) == (0, expected, True)
    safe = next(each for each in ran.report["search"] if each["value"] == ran.report["largest_safe"])
    assert safe["fits"] and not safe["tight"] and 0.95 * expected < safe["value"] <= expected
    assert not fits[expected + 1] and len(fits) < 20 and ran.says(f"with {expected}: fits")


def test_the_safe_value_is_near_the_first_tight_one_where_the_margin_leaps(run):
    source = """
        import sys, torch
        for share in (1, 2):  # the first block's segment has to go back once both no longer fit
            torch.empty(int(sys.argv[1]) * share * 2**24, dtype=torch.uint8, device="cuda")
    """
    report = run(source, "--largest", arguments=["{}"]).report
    both_fit = 14_794 // 48
    assert report["largest"] == 14_794 // 32 and 0.93 * both_fit < report["largest_safe"] <= both_fit


@pytest.mark.slow
def test_the_largest_value_within_a_budget(run):
    assert largest(run, "n * 2**26", "--budget", "1GiB").report["largest"] == 16


@pytest.mark.parametrize(
    ("size", "check", "words"),
    [
        ("2**40", "", "No value fits"),
        ("512", "", "Does memory depend on this argument?"),
        ("512", "import os; os.kill(os.getpid(), 9)", "is not known"),
    ],
)
@pytest.mark.slow
def test_a_search_with_no_answer_says_why(run, size, check, words):
    ran = largest(run, size, check=check)
    assert (ran.status, ran.report["largest"]) == (1, None) and words in ran.report["verdict"]


def test_every_card_is_run(run):
    source = """
        import torch
        gib = 30 if torch.cuda.get_device_capability() == (8, 6) else 12
        torch.empty(gib * 2**30, dtype=torch.uint8, device="cuda")
    """
    report = run(source, "--gpu", "all").report
    assert report["cards"].keys() == CARDS.keys()
    assert [report["cards"][name] for name in ("t4", "a10", "l4", "a100", "p100")] == [
        True,
        False,
        True,
        True,
        None,
    ]
    assert report["smallest_cards"][0] == "t4" and report["device"] == "virtual Tesla T4"


def test_a_run_that_does_not_fit_says_what_it_needs_and_which_cards_have_it(run, tmp_path):
    source = """
        import os, torch
        os.chdir("/")
        print("ran")
        kept = [torch.empty(10 * 2**30, dtype=torch.uint8, device="cuda") for _ in range(3)]
    """
    ran = run(source, again=True)
    assert (ran.status, ran.stdout, ran.report["fits"]) == (1, "ran\n", False)
    assert (ran.report["peak_reserved_bytes"], ran.report["needed_bytes"]) == (10 * GiB, 30 * GiB)
    assert all(30 * GiB < CARDS[name].total_bytes < 41 * GiB for name in ran.report["smallest_cards"])
    assert ran.says(ran.report["smallest_cards"][0])


MODEL = """
import os, torch
from functools import partial
from torch import nn
from torch.utils.checkpoint import checkpoint
changes = {changes}
if "expandable segments" in changes:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.LayerNorm(2048), nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048)
        self.inner = nn.Sequential(*layers)
    def forward(self, x):
        if "checkpointing" in changes:
            return x + checkpoint(self.inner, x, use_reentrant=False)
        return x + self.inner(x)
with torch.device("cuda"):
    model = nn.Sequential(*[Block() for _ in range(4)], nn.Linear(2048, 8192))
optimizer = torch.optim.AdamW(model.parameters(), fused="fused optimizer" in changes or None)
scaler = torch.amp.GradScaler(enabled="autocast" in changes)
for _ in range(9):
    x, labels = torch.randn({batch}, 2048, device="cuda"), torch.zeros({batch}, device="cuda").long()
    if "early zero_grad" in changes:
        optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16, enabled="autocast" in changes):
        loss = nn.functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


def two_steps(run, batch, changes, *options):
    return run(MODEL.format(batch=batch, changes=changes), "--sizes-only", "--steps", "2", *options)


@pytest.mark.parametrize(
    ("batch", "best"), [pytest.param(16, "fused optimizer", marks=pytest.mark.slow), (8192, "checkpointing")]
)
def test_each_change_gives_the_peak_of_the_script_edited_by_hand(run, batch, best):
    report = two_steps(run, batch, [], "--what-if").report
    assert report["savings"][0]["change"] == best and report["smallest_set"] == []
    assert len(report["savings"]) >= 4
    for saving in report["savings"]:
        by_hand = two_steps(run, batch, [saving["change"]]).report
        assert saving["peak_allocated_bytes"] == pytest.approx(by_hand["peak_allocated_bytes"], rel=0.005)
        assert saving["fits"] and saving["applies"] and saving["code"]


def test_a_smallest_set_fits_and_none_of_its_changes_does_alone(run, tmp_path):
    ran = two_steps(run, 16384, [], "--what-if", "--memory", "4800MiB", "--html", "r.html")
    chosen = ran.report["smallest_set"]
    savings = {saving["change"]: saving for saving in ran.report["savings"]}
    by_hand = two_steps(run, 16384, chosen, "--memory", "4800MiB").report
    assert ran.report["fits"] is False and len(chosen) > 1 and by_hand["fits"]
    assert not any(savings[change]["fits"] for change in chosen)
    assert savings[" + ".join(chosen)]["peak_allocated_bytes"] == pytest.approx(
        by_hand["peak_allocated_bytes"], rel=0.005
    )
    assert "use_reentrant=False" in (tmp_path / "r.html").read_text()


@pytest.mark.slow
def test_when_no_set_is_enough_the_nearest_is_shown(run):
    report = two_steps(run, 16384, [], "--what-if", "--budget", "1GiB").report
    nearest = report["savings"][-1]
    assert report["smallest_set"] is None and report["exit_status"] == 1
    assert nearest["peak_allocated_bytes"] < min(
        each["peak_allocated_bytes"] for each in report["savings"][:-1]
    )


@pytest.mark.slow
def test_a_set_of_three(run):
    wanted = ["fused optimizer", "checkpointing", "autocast"]
    peaks_bytes = [
        two_steps(run, 4096, [*names]).report["peak_allocated_bytes"]
        for size in (3, 2)
        for names in itertools.combinations(wanted, size)
    ]
    budget_bytes = (peaks_bytes[0] + min(peaks_bytes[1:])) // 2
    report = two_steps(run, 4096, [], "--what-if", "--budget", str(budget_bytes)).report
    assert two_steps(run, 4096, report["smallest_set"]).report["peak_allocated_bytes"] <= budget_bytes
    assert len(report["smallest_set"]) == 3


@pytest.mark.slow
def test_inference_that_saves_graphs_is_given_no_grad(run):
    source = MODEL.format(batch=8192, changes=[]).partition("optimizer =")[0]
    report = run(source + "model(torch.ones(8192, 2048, device='cuda'))", "--sizes-only", "--what-if").report
    savings = {each["change"]: each for each in report["savings"]}
    assert report["savings"][0]["change"] == "no_grad" and not savings["checkpointing"]["applies"]


@pytest.mark.slow
def test_a_change_that_was_made_already_does_not_apply(run):
    report = two_steps(run, 16, ["autocast", "fused optimizer", "expandable segments"], "--what-if").report
    notes = {saving["change"]: saving["note"] for saving in report["savings"] if not saving["applies"]}
    assert notes.keys() == {"autocast", "fused optimizer", "expandable segments"}
    assert all("already" in note for note in notes.values())


@pytest.mark.parametrize(
    ("model", "call"),
    [
        ("nn.Sequential(*[m for _ in range(8) for m in (layer(), nn.Tanh())])", "model(x)"),
        ("nn.Sequential(*[nn.Sequential(layer(), nn.GELU(), layer()) for _ in range(4)])", "model(x)"),
        (
            "blocks = nn.ModuleList(nn.Sequential(layer(), nn.GELU(), layer()) for _ in range(4))",
            "functools.reduce(lambda x, block: block(x), blocks, x)",
        ),
    ],
    ids=["a plain stack", "nested stacks", "the script's own loop"],
)
@pytest.mark.slow
def test_the_lines_for_checkpointing_give_the_figure_when_pasted(run, model, call):
    source = (
        "import functools, torch\nfrom torch import nn\nlayer = lambda: nn.Linear(256, 256, device='cuda')\n"
        f"model = {model}\n# here\nx = torch.ones(2**17, 256, device='cuda')\n{call}.sum().backward()\n"
    )
    saving = run(source, "--sizes-only", "--what-if").report["savings"]
    [saving] = [each for each in saving if each["change"] == "checkpointing"]
    pasted = run(source.replace("# here", saving["code"]), "--sizes-only").report
    assert saving["saved_bytes"] > 0 and saving["peak_allocated_bytes"] == pasted["peak_allocated_bytes"]


def test_imports_are_done_early_only_up_to_what_could_change_them(tmp_path):
    (tmp_path / "mine.py").write_text("import sys, numpy\nSIZE = int(sys.argv[1])")
    source = b"import os\nos.environ['A'] = '1'\nimport mine\nfrom torch import nn\n"
    early = ["import os; os.environ['A'] = '1'", "import numpy", "from torch import nn"]
    assert imports.opening_statements(source, str(tmp_path)) == (early, True)
    later = source + b"os.environ['B'] = str(mine.SIZE)\nimport torchvision"
    assert imports.opening_statements(later, str(tmp_path)) == (early, False)


@pytest.mark.slow
def test_a_library_is_imported_once_unless_it_looks_at_the_card(tmp_path, monkeypatch):
    site, log = tmp_path / "site", tmp_path / "imports.log"
    (site / "quiet-1.dist-info").mkdir(parents=True)
    (site / "quiet-1.dist-info/RECORD").write_text("quiet.py,,\nlate.py,,\neager.py,,\n")
    for name in ("quiet", "late", "eager"):
        (site / f"{name}.py").write_text(f"import torch; open({str(log)!r}, 'a').write('{name} ')\n")
    with (site / "eager.py").open("a") as file:
        file.write("NAME = torch.cuda.get_device_name()")
    source = "import quiet, eager, torch\nif True: import late\n"
    source += "assert eager.NAME == torch.cuda.get_device_name()\ntorch.empty(2**33, device='cuda')"
    (tmp_path / "script.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parents[2]}:{site}")
    command = [sys.executable, "-m", "willitfit", "run", "--gpu", "all", "--in-place"]
    command += ["--json", "r.json", "script.py"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    cards, imported = json.loads((tmp_path / "r.json").read_text())["cards"], log.read_text().split()
    assert (cards["t4"], cards["a100"], cards["h100"]) == (False, True, True)
    assert (imported.count("quiet"), imported.count("late")) == (1, 2) and imported.count("eager") > 20
