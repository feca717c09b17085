"""The layouts and numbers that `native/` restates are those of NVIDIA's headers, which come with torch."""

import subprocess
from pathlib import Path

import pytest
import torch

from willitfit.virtual.runtime import build

# The wheels leave out the compiler's own headers, which define these marks.
MARKS = "__host__ __device__ __device_builtin__ __builtin_align__(n) __align__(n) CUDARTAPI CUDART_CB"
FIELDS = {
    "uuid": "uuid",
    "pci_bus": "pciBusID",
    "total_memory": "totalGlobalMem",
    "shared_per_block": "sharedMemPerBlock",
    "registers_per_block": "regsPerBlock",
    "warp_size": "warpSize",
    "threads_per_block": "maxThreadsPerBlock",
    "block_shape": "maxThreadsDim",
    "grid_shape": "maxGridSize",
    "major": "major",
    "minor": "minor",
    "sm_count": "multiProcessorCount",
    "unified_addressing": "unifiedAddressing",
    "l2": "l2CacheSize",
    "threads_per_sm": "maxThreadsPerMultiProcessor",
    "shared_per_sm": "sharedMemPerMultiprocessor",
    "registers_per_sm": "regsPerMultiprocessor",
    "shared_per_block_optin": "sharedMemPerBlockOptin",
    "blocks_per_sm": "maxBlocksPerMultiProcessor",
    "reserved_shared": "reservedSharedMemPerBlock",
}
ATTRIBUTES = {
    "MaxThreadsPerBlock": "maxThreadsPerBlock",
    **{f"MaxBlockDim{axis}": f"maxThreadsDim[{index}]" for index, axis in enumerate("XYZ")},
    **{f"MaxGridDim{axis}": f"maxGridSize[{index}]" for index, axis in enumerate("XYZ")},
    "MaxSharedMemoryPerBlock": "sharedMemPerBlock",
    "PciBusId": "pciBusID",
    "WarpSize": "warpSize",
    "MaxRegistersPerBlock": "regsPerBlock",
    "MaxRegistersPerMultiprocessor": "regsPerMultiprocessor",
    "MultiProcessorCount": "multiProcessorCount",
    "L2CacheSize": "l2CacheSize",
    "MaxThreadsPerMultiProcessor": "maxThreadsPerMultiProcessor",
    "UnifiedAddressing": "unifiedAddressing",
    "ComputeCapabilityMajor": "major",
    "ComputeCapabilityMinor": "minor",
    "MaxSharedMemoryPerMultiprocessor": "sharedMemPerMultiprocessor",
    "MaxSharedMemoryPerBlockOptin": "sharedMemPerBlockOptin",
    "MaxBlocksPerMultiprocessor": "maxBlocksPerMultiProcessor",
    "ReservedSharedMemoryPerBlock": "reservedSharedMemPerBlock",
}
KERNEL_FIELDS = {
    "threads_per_block": "maxThreadsPerBlock",
    "registers": "numRegs",
    "ptx_version": "ptxVersion",
    "binary_version": "binaryVersion",
    "dynamic_shared_bytes": "maxDynamicSharedSizeBytes",
}
ERRORS = {
    "INVALID_VALUE": "InvalidValue",
    "OUT_OF_MEMORY": "MemoryAllocation",
    "INVALID_DEVICE": "InvalidDevice",
    "NOT_SUPPORTED": "NotSupported",
}
PROGRAM = """
#include "card.c"
#include <driver_types.h>
#define CHECK(claim) if (!(claim)) puts(#claim);
int wif_fail(int error) {{ return error; }}
int wif_slot_of(int device) {{ return 3; }}
static int attribute(int which) {{ int value; return cudaDeviceGetAttribute(&value, which, 0), value; }}
int main(void) {{
  const Layout *layout = &CUDA_{major};
  struct cudaDeviceProp card;
  wif_card = (Card){{.major = 8, .minor = 9, .sm_count = 58, .l2_bytes = 1, .threads_per_sm = 2,
    .blocks_per_sm = 4, .shared_bytes_per_sm = 5, .shared_bytes_per_block = 6, .sm_clock_mhz = 7,
    .memory_clock_mhz = 11}};
  describe((char *)&card, 0, layout);
  {checks}
}}
"""


def mismatches(include, major, folder):
    claims = ["layout->size == sizeof card"]
    claims += [
        f"layout->{ours} == offsetof(struct cudaDeviceProp, {theirs})" for ours, theirs in FIELDS.items()
    ]
    claims += [f"attribute(cudaDevAttr{name}) == card.{field}" for name, field in ATTRIBUTES.items()]
    claims += [
        f"offsetof(KernelAttributes, {ours}) == offsetof(struct cudaFuncAttributes, {theirs})"
        for ours, theirs in KERNEL_FIELDS.items()
    ]
    claims += ["attribute(cudaDevAttrClockRate) == 7000", "attribute(cudaDevAttrMemoryClockRate) == 11000"]
    claims += [f"attribute(cudaDevAttr{name})" for name in ("ManagedMemory", "ConcurrentManagedAccess")]
    claims += [f"(int){ours} == (int)cudaError{theirs}" for ours, theirs in ERRORS.items()]
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").write_text("".join(f"#define {mark}\n" for mark in MARKS.split()))
    source = PROGRAM.format(major=major, checks="\n".join(f"CHECK({claim})" for claim in claims))
    paths = [f"-I{path}" for path in (build.NATIVE, include, folder)]
    subprocess.run(
        ["cc", *paths, "-x", "c", "-", "-o", folder / "check"], input=source, text=True, check=True
    )
    return subprocess.check_output([folder / "check"], text=True).splitlines()


def test_the_card_is_described_as_the_headers_say(tmp_path):
    major = torch.version.cuda.partition(".")[0]
    wheel = "cuda_runtime" if major == "12" else f"cu{major}"
    include = Path(torch.__file__).parents[1] / "nvidia" / wheel / "include"
    if not (include / "driver_types.h").exists():
        pytest.skip("this torch came without NVIDIA's headers")
    assert mismatches(include, major, tmp_path) == []
