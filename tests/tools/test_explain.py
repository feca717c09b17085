"""`explain` on messages that people met on real cards, in the shapes in which they get pasted."""

import io
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from willitfit import GiB, KiB, MiB, WillItFitError, explain
from willitfit.cli import main
from willitfit.tools import oom_messages

RECORDS = json.loads(Path(__file__).with_name("oom_messages.json").read_text())["messages"]
TEXTS = {record["id"]: record["text"] for record in RECORDS}

# The causes are model-labelled, from each message's figures.
EXPECTED = {
    "thc_0_3": ("unknown", None),
    "thc_0_4": ("unknown", None),
    "bare_cuda_error": ("unknown", None),
    "cached_colab": ("too big", 20 * MiB),
    "cached_fragmented": ("fragmented", 4.88 * GiB),
    "reserved_p100": ("too big", 78 * MiB),
    "reserved_free_exceeds_request": ("another process", 2.26 * GiB),
    "max_split_hint_t4": ("too big", 50 * MiB),
    "capacty_t4": ("too big", 1024 * MiB),
    "expandable_hint": ("too big", 22 * MiB),
    "t4_huge_request": ("too big", 14.82 * GiB),
    "t4_2026": ("too big", 162 * MiB),
    "a100_40": ("too big", 1.75 * GiB),
    "memory_fraction": ("cap", 448 * MiB),
    "private_pools": ("too big", 2 * MiB),
    "other_process": ("another process", 42 * MiB),
    "fragmented_new": ("fragmented", 1.81 * GiB),
    "absurd_process_figure": ("cap", 3.98 * GiB),
    "hip_basic": ("another process", 124 * MiB),
    "hip_cap_and_pools": ("cap", 2 * MiB),
    "hip_free_above_total": ("too big", 16 * GiB),
    "mps_gib": ("too big", 5.81 * GiB),
    "xpu_cap": ("cap", 40 * MiB),
}

TRACEBACK = """Epoch 3: 12.5 GiB free on disk
Traceback (most recent call last):
  File "train.py", line 9, in <module>
    if "CUDA out of memory" in str(error): raise
{}
During handling of the above exception, another exception occurred:
RuntimeError: gave up after a CUDA out of memory error
"""


def with_margin(margin):
    return lambda text: textwrap.indent(textwrap.fill(text, 50), margin)


SHAPES = {
    "wrapped": lambda text: textwrap.fill(text, 33),
    "cut mid-word": lambda text: "\r\n".join(text[at : at + 17] for at in range(0, len(text), 17)),
    "traceback": TRACEBACK.format,
    "torchrun": with_margin("[rank3]: "),
    "quoted": with_margin("> > "),
    "pytest": with_margin("E       "),
    "timestamps": with_margin("2026-03-01T10:20:30.123Z "),
    "boxed": lambda text: "\n".join(f"│ {line:40} │" for line in textwrap.wrap(text, 40)),
    "coloured": lambda text: text.replace(" ", "\x1b[0;31m \x1b[0m"),
    "json": lambda text: json.dumps({"error": textwrap.fill(text, 40)}),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
}


@pytest.mark.parametrize("record", RECORDS, ids=TEXTS)
def test_each_message_gets_its_diagnosis_in_any_shape(record):
    cause, requested_bytes = EXPECTED[record["id"]]
    plain = explain(record["text"])
    assert (plain.cause, plain.requested_bytes) == (cause, requested_bytes and round(requested_bytes))
    assert plain.backend == record["backend"].replace("rocm", "hip")
    assert plain.advice and plain.summary in str(plain) and "<figure" in plain.html()
    for name, reshape in SHAPES.items():
        assert vars(explain(reshape(record["text"]))) == vars(plain), name


def test_cached_means_the_same_in_every_wording():
    assert explain(TEXTS["cached_fragmented"]).cached_bytes == round(7.39 * GiB)
    assert explain(TEXTS["reserved_p100"]).cached_bytes == pytest.approx(0.18 * GiB)
    assert explain(TEXTS["t4_2026"]).cached_bytes == round(558.41 * MiB)
    assert explain(TEXTS["private_pools"]).free_bytes == 896 * KiB


def test_two_messages_do_not_mix_their_figures():
    last = explain(TEXTS["memory_fraction"] + "\n" + TEXTS["t4_2026"])
    assert vars(last) == vars(explain(TEXTS["t4_2026"]))


@pytest.mark.parametrize(
    ("text", "cause", "requested_bytes"),
    [
        (TEXTS["fragmented_new"].partition("memory. ")[2], "fragmented", round(1.81 * GiB)),
        ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU ", "unknown", 20 * MiB),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "too big", 2**60),
        (TEXTS["cached_colab"].replace("2.81 MiB free", "0 bytes free"), "too big", 20 * MiB),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "unknown", None),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000 bytes.", "host", 4000),
        (
            "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : "
            "7.10 GiB\nRequested               : 1.00 GiB\nDevice limit            : 8.00 GiB\n"
            "Free (according to CUDA): 0 bytes",
            "too big",
            GiB,
        ),
    ],
)
def test_other_wordings(text, cause, requested_bytes):
    diagnosis = explain(text)
    assert (diagnosis.cause, diagnosis.requested_bytes) == (cause, requested_bytes)


@pytest.mark.parametrize(
    "text", ["", "hello", "CUDA error: device-side assert triggered", "except torch.cuda.OutOfMemoryError:"]
)
def test_other_text_is_refused(text):
    with pytest.raises(WillItFitError, match="not an OOM message"):
        explain(text)


def command(monkeypatch, data, *options):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    return main(["explain", *options])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_the_command_reads_any_usual_encoding(monkeypatch, capsys, encoding):
    assert command(monkeypatch, f"é\n{TEXTS['t4_2026']}".encode(encoding), "--json") == 0
    assert json.loads(capsys.readouterr().out)["requested_bytes"] == 162 * MiB


def test_the_command_refuses_in_one_line(monkeypatch, capsys):
    assert command(monkeypatch, b"\x00\xff junk") == 2
    assert command(monkeypatch, b"x" * (oom_messages.MAX_CHARACTERS + 1)) == 2
    output = capsys.readouterr()
    first, second = output.err.splitlines()
    assert not output.out and "not an OOM message" in first and "end of the log" in second


def test_the_command_does_not_import_torch():
    code = "import sys; from willitfit.cli import main; main(['explain']); assert 'torch' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", code], input=TEXTS["xpu_cap"], text=True, capture_output=True
    )
    assert done.returncode == 0 and done.stdout.startswith("Cause: cap")
