// The card's properties. PyTorch chooses kernels, and so their temporaries, from these.
#include "runtime.h"
#include <stdio.h>
#include <string.h>

Card wif_card;
int wif_card_was_described;

// Limits by compute capability, from the CUDA C++ Programming Guide's technical specifications.
static int is(int major, int minor) { return wif_card.major == major && wif_card.minor == minor; }
static int is_small_ampere(void) { return wif_card.major == 8 && wif_card.minor > 0; }
static int threads_per_sm(void) { return is(7, 5) ? 1024 : is_small_ampere() ? 1536 : 2048; }
static int blocks_per_sm(void) { return is(8, 9) ? 24 : is(7, 5) || is_small_ampere() ? 16 : 32; }
static int reserved_shared_bytes(void) { return wif_card.major >= 8 ? 1024 : 0; }
static int l2_bytes(void) { return (wif_card.major >= 9 ? 50 : is(8, 9) ? 48 : is(8, 0) ? 40 : 4) << 20; }
static int shared_bytes_per_sm(void) {
  return (wif_card.major >= 9 ? 228 : is(8, 0) ? 164 : is_small_ampere() ? 100 : is(7, 0) ? 96 : 64) << 10;
}
static int shared_bytes_per_block(void) { return shared_bytes_per_sm() - reserved_shared_bytes(); }

// Where the fields that we fill lie in struct cudaDeviceProp. CUDA 13 removed some fields, and
// changed the function's name, so one library serves both.
typedef struct {
  int size, total_memory, shared_per_block, registers_per_block, warp_size, threads_per_block, block_shape,
      grid_shape, major, minor, sm_count, unified_addressing, l2, threads_per_sm, shared_per_sm, registers_per_sm,
      shared_per_block_optin, blocks_per_sm, reserved_shared;
} Layout;
static const Layout CUDA_12 = {1032, 288, 296, 304, 308, 320, 324, 336, 360, 364, 388, 604, 616, 624, 640, 648, 696, 712, 720};
static const Layout CUDA_13 = {1008, 288, 296, 304, 308, 320, 324, 336, 360, 364, 384, 588, 596, 604, 624, 632, 672, 688, 696};

static int describe(char *properties, int device, const Layout *at) {
  if (device) return wif_fail(INVALID_DEVICE);
  wif_card_was_described = 1;
#define SET(type, field, ...) memcpy(properties + at->field, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))
  memset(properties, 0, at->size);
  strcpy(properties, wif_card.name);
  SET(size_t, total_memory, wif_card.total_bytes);
  SET(size_t, shared_per_block, 48 << 10);
  SET(size_t, shared_per_sm, shared_bytes_per_sm());
  SET(size_t, shared_per_block_optin, shared_bytes_per_block());
  SET(size_t, reserved_shared, reserved_shared_bytes());
  SET(int, registers_per_block, 65536);
  SET(int, registers_per_sm, 65536);
  SET(int, warp_size, 32);
  SET(int, threads_per_block, 1024);
  SET(int, block_shape, 1024, 1024, 64);
  SET(int, grid_shape, INT32_MAX, 65535, 65535);
  SET(int, major, wif_card.major);
  SET(int, minor, wif_card.minor);
  SET(int, sm_count, wif_card.sm_count);
  SET(int, unified_addressing, 1);
  SET(int, l2, l2_bytes());
  SET(int, threads_per_sm, threads_per_sm());
  SET(int, blocks_per_sm, blocks_per_sm());
  return SUCCESS;
}

int cudaGetDeviceProperties_v2(char *properties, int device) { return describe(properties, device, &CUDA_12); }
int cudaGetDeviceProperties(char *properties, int device) { return describe(properties, device, &CUDA_13); }

// The cases are values of enum cudaDeviceAttr. What is not listed is an optional feature, or a
// clock rate, and this card has neither.
int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  if (device) return wif_fail(INVALID_DEVICE);
  switch (attribute) {
    case 1: case 2: case 3: *value = 1024; break;  // threads in a block: in all, along x, along y
    case 4: *value = 64; break;                    // along z
    case 5: *value = INT32_MAX; break;             // blocks in a grid, along x
    case 6: case 7: *value = 65535; break;         // along y, along z
    case 8: *value = 48 << 10; break;              // shared memory for a block, by default
    case 10: *value = 32; break;                   // warp size
    case 12: case 82: *value = 65536; break;       // registers for a block, for a multiprocessor
    case 16: *value = wif_card.sm_count; break;
    case 38: *value = l2_bytes(); break;
    case 39: *value = threads_per_sm(); break;
    case 41: case 102: *value = 1; break;          // unified addressing, virtual memory management
    case 75: *value = wif_card.major; break;
    case 76: *value = wif_card.minor; break;
    case 81: *value = shared_bytes_per_sm(); break;
    case 97: *value = shared_bytes_per_block(); break;
    case 106: *value = blocks_per_sm(); break;
    case 111: *value = reserved_shared_bytes(); break;
    default: *value = 0;
  }
  return SUCCESS;
}

int cudaGetDeviceCount(int *count) { return *count = 1, SUCCESS; }
int cudaGetDevice(int *device) { return *device = 0, SUCCESS; }
int cudaSetDevice(int device) { return device ? wif_fail(INVALID_DEVICE) : SUCCESS; }
int cudaDriverGetVersion(int *version) { return *version = wif_card.cuda_version, SUCCESS; }
int cudaRuntimeGetVersion(int *version) { return *version = wif_card.cuda_version, SUCCESS; }
int cudaDeviceGetPCIBusId(char *id, int size) { return snprintf(id, size, "0000:00:00.0"), SUCCESS; }

typedef struct {
  size_t shared_bytes, constant_bytes, local_bytes;
  int threads_per_block, registers, ptx_version, binary_version, cache_mode, dynamic_shared_bytes, carveout;
} KernelAttributes;

// The version is that of the code, not of the card: PyTorch's wheels have 7.5, 8.6 and each x.0, so an
// L4 (8.9) runs the code for 8.6. CUB's sorts and scans refuse a version that they were not built for.
int cudaFuncGetAttributes(KernelAttributes *attributes) {
  int built_minor = wif_card.major == 7 ? 5 : wif_card.major == 8 ? 6 : 0;
  int version = 10 * wif_card.major + (wif_card.minor >= built_minor ? built_minor : 0);
  *attributes = (KernelAttributes){.threads_per_block = 1024, .registers = 32, .ptx_version = version,
                                   .binary_version = version, .dynamic_shared_bytes = 48 << 10};
  return SUCCESS;
}

// The true figure depends on the kernel's registers, which we cannot see. It sizes only the few
// KiB of scratch that sorts and scans take.
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, SUCCESS; }
