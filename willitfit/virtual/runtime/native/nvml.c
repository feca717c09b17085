// The NVML calls that PyTorch and pynvml make, answered from the runtime's books. This file is a
// library of its own, because both load it by name. A call that is not here is "not found".
#include "runtime.h"
#include <stdio.h>
#include <unistd.h>

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3, NVML_NOT_FOUND = 6, NVML_INSUFFICIENT_SIZE = 7 };
typedef unsigned long long Bytes;
#define UUID "GPU-00000000-0000-0000-0000-0000000000%02x"

// A card's handle is its slot, plus one so that none is null.
static int slot_of(void *card) { return (uintptr_t)card - 1; }
static int find(unsigned slot, void **card, int error) {
  return slot < (unsigned)wif_card.count ? (*card = (void *)(uintptr_t)(slot + 1), SUCCESS) : error;
}

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(void) { return "not supported by the virtual GPU"; }

static int text(char *to, unsigned size, const char *from) {
  return (unsigned)snprintf(to, size, "%s", from) < size ? SUCCESS : NVML_INSUFFICIENT_SIZE;
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) { return text(version, size, "virtual"); }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = wif_card.cuda_version, SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = wif_card.count, SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { return find(index, card, NVML_INVALID_ARGUMENT); }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **card) {
  unsigned bus;
  return sscanf(id, "%*x:%x", &bus) == 1 ? find(bus, card, NVML_NOT_FOUND) : NVML_INVALID_ARGUMENT;
}
int nvmlDeviceGetIndex(void *card, unsigned *index) { return *index = slot_of(card), SUCCESS; }
int nvmlDeviceGetName(void *card, char *name, unsigned size) { return text(name, size, wif_card.name); }
int nvmlDeviceGetUUID(void *card, char *uuid, unsigned size) {
  return (unsigned)snprintf(uuid, size, UUID, slot_of(card)) < size ? SUCCESS : NVML_INSUFFICIENT_SIZE;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, void **card) {
  unsigned slot;
  return sscanf(uuid, UUID, &slot) == 1 ? find(slot, card, NVML_NOT_FOUND) : NVML_NOT_FOUND;
}
int nvmlDeviceGetCudaComputeCapability(void *card, int *major, int *minor) {
  return *major = wif_card.major, *minor = wif_card.minor, SUCCESS;
}

typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned version; Bytes total, reserved, free, used; } MemoryV2;

int nvmlDeviceGetMemoryInfo(void *card, Memory *memory) {
  Bytes used = wif_used_bytes(slot_of(card));
  return *memory = (Memory){wif_card.total_bytes, wif_card.total_bytes - used, used}, SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(void *card, MemoryV2 *memory) {
  Bytes used = wif_used_bytes(slot_of(card));
  return *memory = (MemoryV2){memory->version, wif_card.total_bytes, 0, wif_card.total_bytes - used, used}, SUCCESS;
}

typedef struct { unsigned pid; Bytes used; } Process;
typedef struct { Process process; unsigned gpu_instance, compute_instance; } ProcessV2;

int nvmlDeviceGetComputeRunningProcesses(void *card, unsigned *count, Process *processes) {
  unsigned room = *count;
  *count = wif_context_is_open(slot_of(card));
  if (room < *count) return NVML_INSUFFICIENT_SIZE;
  if (*count) *processes = (Process){getpid(), wif_used_bytes(slot_of(card))};
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *card, unsigned *count, ProcessV2 *processes) {
  int status = nvmlDeviceGetComputeRunningProcesses(card, count, (Process *)processes);
  if (status == SUCCESS && *count) processes->gpu_instance = processes->compute_instance = -1;
  return status;
}

int nvmlDeviceGetComputeRunningProcesses_v2(void *card, unsigned *count, ProcessV2 *processes) {
  return nvmlDeviceGetComputeRunningProcesses_v3(card, count, processes);
}

typedef struct { unsigned version; char cluster[16]; int status; unsigned clique; unsigned char state; } Fabric;

int nvmlDeviceGetGpuFabricInfoV(void *card, Fabric *fabric) {
  return *fabric = (Fabric){.version = fabric->version}, SUCCESS;  // state 0: not part of one
}

// No sensors and no links. PyTorch needs the last two to exist.
int nvmlDeviceGetUtilizationRates(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetTemperature(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetPowerUsage(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetClockInfo(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }
