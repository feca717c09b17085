// The driver API: contexts, run-time modules, and the virtual memory calls of expandable segments.
#include "runtime.h"
#include <dlfcn.h>

int cudaDeviceGetAttribute(int *value, int attribute, int device);

int cuInit(void) { return SUCCESS; }
int cuDriverGetVersion(int *version) { return *version = wif_card.cuda_version, SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, wif_slot_of(ordinal) < 0 ? INVALID_DEVICE : SUCCESS; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return cudaDeviceGetAttribute(value, attribute, device); }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  if (wif_slot_of(device) < 0) return INVALID_DEVICE;
  return *flags = 0, *active = wif_context_is_open(wif_slot_of(device)), SUCCESS;
}
int cuDevicePrimaryCtxRetain(void **context, int device) {
  if (wif_slot_of(device) < 0) return INVALID_DEVICE;
  return wif_open_context(wif_slot_of(device)), *context = (char *)&wif_card + device, SUCCESS;
}
int cuCtxGetCurrent(void **context) { return cuDevicePrimaryCtxRetain(context, wif_current_device()); }
int cuCtxSetCurrent(void) { return SUCCESS; }

// PyTorch compiles some elementwise kernels, such as lgamma, on first use. NVIDIA's compiler needs
// no card, but it asks any driver that it finds for a private table, and crashes if it cannot ask.
int cuGetExportTable(const void **table) { return *table = NULL, NOT_SUPPORTED; }
int cuModuleLoadData(void **module) { return *module = wif_new_handle(), SUCCESS; }
int cuModuleGetFunction(void **function) { return *function = wif_new_handle(), SUCCESS; }

// Reserved addresses are usable at once; a handle is the size that it was charged, plus its card's slot.
int cuMemGetAllocationGranularity(size_t *size) { return *size = 2 << 20, SUCCESS; }
int cuMemAddressReserve(void **pointer, size_t size) { return (*pointer = wif_reserve(size)) ? SUCCESS : OUT_OF_MEMORY; }
int cuMemAddressFree(void *pointer) { return wif_release(pointer), SUCCESS; }
typedef struct { int type, handle_types, location_type, device; } AllocationProperties;
int cuMemCreate(int64_t *handle, size_t size, const AllocationProperties *properties) {
  int slot = wif_slot_of(properties->device);
  if (slot < 0) return INVALID_DEVICE;
  return wif_charge(slot, size) ? (*handle = size + slot, SUCCESS) : OUT_OF_MEMORY;
}
int cuMemRelease(int64_t handle) { return wif_charge(handle % MAX_CARDS, handle % MAX_CARDS - handle), SUCCESS; }
int cuMemMap(void) { return SUCCESS; }
int cuMemUnmap(void) { return SUCCESS; }
int cuMemSetAccess(void) { return SUCCESS; }

static int unsupported(void) { return wif_refuse("this call to the CUDA driver", NOT_SUPPORTED); }

// PyTorch looks up all the driver's functions at once, and stops if one is missing.
int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *status) {
  void *found = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
  *function = found ? found : (void *)unsupported;
  if (status) *status = SUCCESS;
  return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}
