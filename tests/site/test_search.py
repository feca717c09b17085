"""What people type into the search box leads to the page that answers it."""

import pytest

FULL_MESSAGE = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of "
    "14.75 GiB of which 9.06 MiB is free. Process 2311 has 14.74 GiB memory in use."
)
PAGE_OF = {
    "CUDA out of memory": "oom",
    "RuntimeError: CUDA out of memory": "oom",
    "torch.cuda.OutOfMemoryError": "oom",
    FULL_MESSAGE: "oom",
    "OOM": "oom",
    "CUBLAS_STATUS_ALLOC_FAILED": "oom",
    "VRAM": "start-here",
    "nvidia-smi": "anatomy",
    "max_memory_allocated": "anatomy",
    "memory snapshot": "anatomy",
    "cudnn workspace": "anatomy",
    "saved tensors": "activations",
    "inplace relu": "activations",
    "gradient accumulation": "mini-batching",
    "micro-batch": "mini-batching",
    "effective batch size": "mini-batching",
    "pin_memory": "mini-batching",
    "DataLoader": "mini-batching",
    "Adam memory": "optimizer-state",
    "weight decay": "optimizer-state",
    "fp16": "half-precision",
    "bf16": "half-precision",
    "mixed precision": "half-precision",
    "GradScaler": "half-precision",
    "gradient checkpointing": "checkpointing",
    "use_reentrant": "checkpointing",
    "memory leak": "leaks",
    "gc.collect": "leaks",
    "host RAM": "leaks",
    "map_location": "inference",
    "inference_mode": "inference",
    "fragmentation": "allocator",
    "PYTORCH_CUDA_ALLOC_CONF": "allocator",
    "max_split_size_mb": "allocator",
    "reserved but unallocated": "allocator",
    "FlashAttention": "transformers",
    "KV cache": "transformers",
    "sequence length": "transformers",
    "FSDP": "multi-gpu",
    "tensor parallelism": "multi-gpu",
    "QLoRA": "quantization",
    "8-bit optimizer": "quantization",
    "torch.compile": "compile",
}


def first_pages(tab, query):
    tab.goto("search.html")
    tab.locator(".bd-search-container input").fill(query)
    tab.keyboard.press("Enter")
    tab.locator("#search-results h2", has_text="Search Results").wait_for(state="attached")
    links = tab.locator("#search-results li > a").evaluate_all("links => links.map(link => link.pathname)")
    return [link.rpartition("/")[2].removesuffix(".html") for link in links[:3]]


@pytest.mark.parametrize("query", PAGE_OF, ids=lambda query: query[:32])
def test_the_right_page_is_among_the_first_three(tab, query):
    assert PAGE_OF[query] in first_pages(tab, query)


def test_a_word_that_the_book_lacks_finds_nothing(tab):
    assert first_pages(tab, "<xylophone>") == []
