"""`explain` on messages that people met on real cards, in the shapes in which they get pasted."""

import gzip
import io
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from willitfit import GiB, KiB, MiB, WillItFitError, explain
from willitfit.cli import main
from willitfit.tools.explain import book_sections, logs, oom_texts, rules
from willitfit.tools.explain.oom_figures import is_fragmented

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
    "trainer_eval_logits": ("too big", 12.94 * GiB),
    "xpu_4gib_limit": ("allocation limit", 4 * GiB),
    "xpu_block_limit_ipex": ("allocation limit", 7.03 * GiB),
    "mps_other_allocations": ("outside PyTorch", 563.62 * MiB),
    "cublas_alloc_bad_index": ("unknown", None),
    "cudnn_no_algorithm": ("unknown", None),
    "cudnn_no_engine": ("unknown", None),
    "wsl_pinned": ("host", None),
    "malloc_async_bare": ("unknown", None),
    "malloc_async_desktop": ("another process", 952 * MiB),
    "vllm_sampler_warmup": ("too big", None),
    "conv_workspace_48gib": ("too big", 48.01 * GiB),
    "torch23_cut_at_gpu": ("too big", 108 * GiB),
    "private_pools_thin": ("too big", 546 * MiB),
    "sdpa_math_on_t4": ("too big", 28.87 * GiB),
    "eight_ranks_zero_bytes": ("another process", 130 * MiB),
    "strix_halo_unified": ("another process", 3.31 * GiB),
    "expandable_handles_assert": ("unknown", None),
    "wsl_device_not_ready": ("unknown", None),
    "more_than_1eb": ("too big", 2**60),
    "comfy_bare_allocation": ("unknown", None),
    "windows_spill_softmax": ("too big", GiB),
    "ends_in_threshold": ("too big", GiB),
    "small_card": ("too big", 32 * MiB),
    "ends_in_linear": ("too big", 496 * MiB),
    "large_request_tipped": ("too big", 18.56 * GiB),
    "cut_after_own_process": ("unknown", 4 * GiB),
    "full_with_a_little_free": ("too big", 20 * MiB),
}
# What the report's thread found, which the diagnosis has to name.
NAMED = {
    "trainer_eval_logits": ["eval_accumulation_steps", "preprocess_logits_for_metrics"],
    "xpu_4gib_limit": ["4 GiB or more"],
    "xpu_block_limit_ipex": ["4 GiB or more"],
    "mps_other_allocations": ["7.42 GiB", "only 1.45 GiB"],
    "cublas_alloc_bad_index": ["IndexError", "token id"],
    "cudnn_no_algorithm": ["usually an out-of-memory", "batch size"],
    "cudnn_no_engine": ["may hide an out-of-memory", "mismatched"],
    "wsl_pinned": ["pin_memory=False"],
    "malloc_async_bare": ["GPU's memory ran out", "no figures"],
    "malloc_async_desktop": ["2.45 GiB", "browser"],
    "vllm_sampler_warmup": ["max_num_seqs", "gpu_memory_utilization"],
    "conv_workspace_48gib": ["One request", "workspace"],
    "torch23_cut_at_gpu": ["108.00 GiB", "workspace"],
    "private_pools_thin": [
        "fragmentation tipped it over",
        "1. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments",
    ],
    "sdpa_math_on_t4": ["math kernel", "float16 and not bfloat16"],
    "eight_ranks_zero_bytes": ["8 processes", "ranks of one job", "LOCAL_RANK"],
    "strix_halo_unified": ["shares its memory with the CPU", "69.46 GiB"],
    "expandable_handles_assert": ["follows an out-of-memory error", "1. Restart Python"],
    "wsl_device_not_ready": ["may be an out-of-memory error", "WSL 2"],
    "more_than_1eb": ["no shortage of memory", "overflowed"],
    "comfy_bare_allocation": ["GPU's memory ran out", "1. Lower the resolution", "--lowvram"],
    "windows_spill_softmax": ["naive attention", "host's RAM"],
    "ends_in_threshold": ["ends in threshold"],
    "small_card": ["1.38 GiB is taken by the CUDA context"],
    "ends_in_linear": ["ends in linear"],
    "large_request_tipped": ["fragmentation tipped it over"],
    "cut_after_own_process": ["no other program is to blame", "1. Lower the batch size"],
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
    assert plain.backend == ("host" if cause == "host" else record["backend"].replace("rocm", "hip"))
    assert [words for words in NAMED.get(record["id"], []) if words not in str(plain)] == []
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


@pytest.mark.parametrize("record", RECORDS, ids=TEXTS)
def test_a_message_cut_anywhere_gets_no_cause_that_the_whole_rules_out(record):
    text, whole = record["text"], explain(record["text"])
    for space in re.finditer(" ", text):
        try:
            part = explain(text[: space.start()])
        except WillItFitError:
            continue
        assert part.cause in ("unknown", whole.cause), text[: space.start()]


def figures(asked, total, free, allocated, cached):
    return (
        f"CUDA out of memory. Tried to allocate {asked} GiB. GPU 0 has a total capacity of {total} GiB of "
        f"which {free} GiB is free. Of the allocated memory {allocated} GiB is allocated by PyTorch, and "
        f"{cached} GiB is reserved by PyTorch but unallocated."
    )


@pytest.mark.parametrize(
    ("asked", "free", "allocated", "cached", "cause"),
    [
        (2, 1, 11.6, 1.8, "fragmented"),  # less is unallocated than was asked for, but the free memory helps
        (3, 1, 11.6, 1.8, "too big"),
        (0.1, 0.01, 13.9, 0.5, "too big"),  # more is unallocated than was asked for, but too little to matter
    ],
)
def test_one_rule_for_fragmentation(asked, free, allocated, cached, cause):
    diagnosis = explain(figures(asked, 14.56, free, allocated, cached))
    rule = is_fragmented(*(int(size * GiB) for size in (asked, allocated, allocated + cached, 14.41)))
    assert diagnosis.cause == cause and diagnosis.fragmented == rule == (cause == "fragmented")


DSA = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"


@pytest.mark.parametrize(
    ("text", "cause", "words"),
    [
        (f"Indexing.cu:658: Assertion `srcIndex < srcSelectDimSize` failed.\n{CUBLAS}", "bad index", "CPU"),
        (f"{DSA}\n{CUBLAS}", "unknown", "does not say which"),
        (
            f"  torch._C._cuda_setDevice(device)\nRuntimeError: CUDA error: out of memory\n{DSA}",
            "another process",
            "context",
        ),
        (
            "ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'",
            "unknown",
            "nvidia-smi",
        ),
        (
            'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":830',
            "unknown",
            "MIG",
        ),
        ("RuntimeError: Invalid buffer size: 14.40 GB", "allocation limit", "Metal"),
        ("DataLoader worker (pid 7) is killed by signal: Killed.", "host", "dmesg"),
        (
            "Bus error. It is possible that dataloader's workers are out of shared memory.",
            "host",
            "--shm-size",
        ),
        (
            "OSError: [WinError 1455] The paging file is too small for this operation to complete",
            "host",
            "RAM",
        ),
        (f"{TEXTS['bare_cuda_error']}\nexitcode: -9", "unknown", "no figures"),
        (figures(0.0125, 10.92, 9.28, 0.01, 0.005), "unknown", "driver refused"),
        (figures(1, 8, 0, 17.2, 1.9), "too big", "host's RAM"),
        (figures(16, 16.48, 16.07, 0, 0).replace("CUDA", "XPU"), "unknown", "xpu-smi"),
        (TEXTS["malloc_async_desktop"].replace("21.55", "14.00"), "unknown", "own pool"),
        (TEXTS["mps_other_allocations"].replace("1.45", "7.90").replace("7.42", "1.04"), "too big", "batch"),
    ],
)
def test_errors_that_hide_a_lack_of_memory_or_only_look_like_one(text, cause, words):
    diagnosis = explain(text)
    assert diagnosis.cause == cause and words in str(diagnosis)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("OutOfResources: out of resource: shared memory, Required: 131072", "not its VRAM"),
        (f"CUDA error: an illegal memory access was encountered\n{DSA}", "bad index"),
        ("OOM when allocating tensor with shape[32,64]", "TensorFlow"),
        (
            "stream_executor/cuda/cuda_driver.cc:739] failed to allocate 4G: CUDA_ERROR_OUT_OF_MEMORY",
            "TensorFlow",
        ),
        (
            '    if "CUDA out of memory" in str(error):\nNameError: name "error" is not defined',
            "expected text",
        ),
    ],
)
def test_a_refusal_says_what_the_error_is_instead(text, reason):
    with pytest.raises(WillItFitError, match=f"not an OOM message: .*{reason}"):
        explain(text)


def test_only_the_traceback_of_the_message_itself_is_read():
    earlier = 'Traceback (most recent call last):\n  File "torch/serialization.py", line 1\nKeyError: 1\n'
    assert vars(explain(earlier + TRACEBACK.format(TEXTS["t4_2026"]))) == vars(explain(TEXTS["t4_2026"]))
    assert "map_location" in str(explain(earlier + TEXTS["t4_2026"]))
    assert explain(earlier + TEXTS["other_process"]).advice == explain(TEXTS["other_process"]).advice


def with_processes(*sizes_gib, own=True):
    listed = "".join(
        f"Process {1000 + at} has {size} GiB memory in use. " for at, size in enumerate(sizes_gib)
    )
    listed += "Including non-PyTorch memory, this process has 10.5 GiB memory in use. " if own else ""
    total = sum(sizes_gib) + (10.6 if own else 0.1)
    return figures(1, total, 0.1, 10, 0.1).replace("Of the", f"{listed}Of the")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (with_processes(10.4, 9.9, 10.5), "4 processes on this one GPU"),
        (with_processes(10.4, 10.5, own=False), "2 processes on this one GPU"),  # in a container
        (with_processes(*[0.5] * 7), "7 small processes"),
        (with_processes(60), "an old notebook kernel"),
    ],
)
def test_ranks_on_one_gpu_are_told_from_a_strangers_job(text, words):
    diagnosis = explain(text)
    assert diagnosis.cause == "another process" and words in str(diagnosis)


def ending_in(line, *callers):
    frames = [f'  File "{path}", line 5, in {name}\n    go()\n' for path, name in callers]
    return f'Traceback (most recent call last):\n{"".join(frames)}  File "a.py", line 9, in f\n    {line}\n'


@pytest.mark.parametrize(
    ("traceback", "words"),
    [
        (ending_in("att = q @ k.transpose(-2, -1)"), "naive attention"),
        (ending_in("return Variable._execution_engine.run_backward("), "backward pass"),
        (ending_in("outputs = torch.cat(outputs)"), "joining tensors"),
        (ending_in("data = data.to(device)"), "copying something"),
        (ending_in("image = self.vae.decode(latents)"), "enable_tiling"),
        (ending_in("y = F.gelu(x)", ("diffusers/pipelines/flux.py", "__call__")), "enable_model_cpu_offload"),
        (
            ending_in("y = F.gelu(x)", ("torch/utils/_contextlib.py", "decorate_context")),
            "probably inference",
        ),
        (ending_in("y = F.interpolate(x, size)"), "ends in interpolate"),
    ],
)
def test_the_last_line_of_the_traceback_is_read(traceback, words):
    assert words in str(explain(traceback + TEXTS["t4_2026"]))


def test_advice_for_a_convolution_is_not_given_for_another_operation():
    diagnosis = explain(ending_in("d = torch.cdist(a, b)") + figures(300, 14.56, 14, 0.1, 0.1))
    assert "ends in cdist" in diagnosis.summary and "convolution" not in str(diagnosis)
    assert "broadcast" in diagnosis.advice[0]


def test_comfyui_puts_the_traceback_after_the_message():
    trace = '\n```\n  File "C:\\app\\nodes.py", line 267, in decode\n    return vae.decode(samples)\n```\n'
    report = f"{TEXTS['comfy_bare_allocation']}{trace}## System Information\n- **OS:** nt\n"
    assert "VAE Decode (Tiled)" in explain(report).advice[0]


def test_the_rules_can_be_exported_whole():
    exported = json.loads(json.dumps(rules.as_json()))
    assert exported["thresholds"]["notable_share"] == 0.1 and exported["texts"] == oom_texts.TEXTS
    assert exported["places"][0]["section"]["link"] == book_sections.LOGITS.link
    assert "(?<backend>" in exported["patterns"]["start"] and "(?P" not in json.dumps(exported)
    source = "".join(path.read_text() for path in Path(rules.__file__).parent.glob("*.py"))
    assert [name for name in oom_texts.TEXTS if not re.search(f"[\"']{name}[\"'][^:]", source)] == []


def test_every_section_that_is_linked_is_in_the_book():
    book = Path(__file__).parents[2] / "book"
    sections = [each for each in vars(book_sections).values() if isinstance(each, book_sections.Section)]
    assert [s for s in sections if f"# {s.heading}\n" not in (book / f"{s.page}.md").read_text()] == []
    assert explain(TEXTS["fragmented_new"]).link == book_sections.FRAGMENTATION.link


def command(monkeypatch, data, *options):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    return main(["explain", *options])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_the_command_reads_any_usual_encoding(monkeypatch, capsys, encoding):
    assert command(monkeypatch, f"é\n{TEXTS['t4_2026']}".encode(encoding), "--json") == 0
    assert json.loads(capsys.readouterr().out)["requested_bytes"] == 162 * MiB


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(("before", "after"), [(0, 900), (900, 0), *((at, 300) for at in range(100, 200, 7))])
def test_a_log_of_any_length_is_read_to_its_end(monkeypatch, capsys, before, after, encoding):
    monkeypatch.setattr(logs, "PIECE_BYTES", 701)
    monkeypatch.setattr(logs, "KEPT_CHARACTERS", 1000)
    bar, error = "\r 42%|████▏     | 420/1000 [00:07<00:10]", ending_in("x = F.gelu(x)") + TEXTS["t4_2026"]
    log = f"{TEXTS['memory_fraction']}\n{bar * before}\n{error}\n{bar * after}"
    assert command(monkeypatch, log.encode(encoding), "--json") == 0
    assert json.loads(capsys.readouterr().out)["summary"] == explain(error).summary
    assert sys.stdin.buffer.read() == b""


def test_the_command_reads_a_file_and_writes_a_page(tmp_path, capsys):
    (tmp_path / "train.log.gz").write_bytes(gzip.compress(TEXTS["xpu_cap"].encode()))
    assert main(["explain", str(tmp_path / "train.log.gz"), "--html", str(tmp_path / "page.html")]) == 0
    assert "Cause: cap" in capsys.readouterr().out and "Cause: cap" in (tmp_path / "page.html").read_text()


def test_the_command_refuses_in_one_line(monkeypatch, capsys):
    assert command(monkeypatch, b"\x00\xff junk") == 2
    assert main(["explain", "no-such.log"]) == 2
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["explain"]) == 2
    output = capsys.readouterr()
    first, second, third = output.err.splitlines()
    assert "stdin is closed" in third
    assert not output.out and "not an OOM message" in first and "no file" in second


def test_the_command_does_not_import_torch():
    code = "import sys; from willitfit.cli import main; main(['explain']); assert 'torch' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", code], input=TEXTS["xpu_cap"], text=True, capture_output=True
    )
    assert done.returncode == 0 and done.stdout.startswith("Cause: cap")
