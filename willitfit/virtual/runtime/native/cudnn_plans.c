// cuDNN's graph API, through which PyTorch plans convolutions and attention. NVIDIA's own library does
// the planning: since 9.8 it takes a description of a card in place of a handle ("deviceless
// compilation"). So the engine, and the workspace that PyTorch allocates for it, are those of a real
// card. Only the execution is left out.
#include "workspaces.h"
#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

// From cudnn_graph.h: types of attribute, types of descriptor, a note on an engine, and attributes.
enum { TYPE_HANDLE = 0, TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15, TYPE_BEHAVIOR = 19, TYPE_INT32 = 23, TYPE_CHAR = 24 };
enum { ENGINE_DESCRIPTOR = 2, CONFIG_DESCRIPTOR = 3, DEVICE_DESCRIPTOR = 38 };
enum { RUNTIME_COMPILATION = 0 };
enum { HEURISTICS_GRAPH = 201, HEURISTICS_RESULTS = 202, HEURISTICS_DEVICE = 204,
       CONFIG_ENGINE = 300, CONFIG_WORKSPACE = 303,
       PLAN_HANDLE = 400, PLAN_CONFIG = 401, PLAN_WORKSPACE = 402, PLAN_DEVICE = 407,
       ENGINE_GRAPH = 1300, ENGINE_BEHAVIOR = 1305, ENGINE_DEVICE = 1307, DEVICE_JSON = 2702 };

int cudaDeviceGetAttribute(int *value, int attribute, int device);

static struct {
  int (*create)(int type, void **descriptor);
  int (*set)(void *descriptor, int attribute, int type, int64_t count, const void *values);
  int (*get)(void *descriptor, int attribute, int type, int64_t wanted, int64_t *count, void *values);
  int (*finalize)(void *descriptor);
  int (*destroy)(void *descriptor);
} nvidia;

static void *described_card;  // NULL if this cuDNN cannot plan without a card

void *wif_cudnn_function(const char *name) { return dlsym(dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD), name); }

static int attribute(int which) {
  int value;
  cudaDeviceGetAttribute(&value, which, 0);
  return value;
}

// The text that cuDNN itself writes for a real card. The numbers are values of enum cudaDeviceAttr.
static int write_description(char *text, size_t size) {
  return snprintf(
      text, size,
      "{\"deviceVer\":%d,\"multiProcessorCount\":%d,\"warpSize\":%d,\"maxSharedMemoryPerBlock\":%d,"
      "\"maxSharedMemoryPerBlockOptin\":%d,\"reservedSharedMemoryPerBlock\":%d,\"maxRegistersPerSM\":%d,"
      "\"maxCtasPerSM\":%d,\"maxThreadsPerBlock\":%d,\"maxThreadsPerSM\":%d,\"regsPerBlock\":%d,"
      "\"totalGlobalMem\":%zu,\"smClockRateKHz\":%d,\"memClockRateKHz\":%d,\"memoryBusWidth\":%d,\"l2CacheSize\":%d,"
      "\"maxBlockSize\":[%d,%d,%d],\"maxGridSize\":[%d,%d,%d],\"supportCoopLaunch\":1,\"pciDeviceId\":0,"
      "\"isTccDriver\":0,\"cudaDeviceId\":0,\"driverVer\":%d,\"deviceName\":\"virtual\"}",
      100 * attribute(75) + 10 * attribute(76), attribute(16), attribute(10), attribute(8),
      attribute(97), attribute(111), attribute(82),
      attribute(106), attribute(1), attribute(39), attribute(12),
      wif_card.total_bytes, attribute(13), attribute(36), attribute(37), attribute(38),
      attribute(2), attribute(3), attribute(4), attribute(5), attribute(6), attribute(7),
      wif_card.cuda_version);
}

// cuDNN goes on without a library of engines that does not load, and would then choose otherwise than on a card.
static int engines_load(void *function_of_cudnn) {
  Dl_info cudnn;
  char pattern[PATH_MAX];
  glob_t found;
  if (!dladdr(function_of_cudnn, &cudnn)) return 0;
  int folder_length = strrchr(cudnn.dli_fname, '/') - cudnn.dli_fname;
  snprintf(pattern, sizeof pattern, "%.*s/libcudnn_engines_*.so.9", folder_length, cudnn.dli_fname);
  if (glob(pattern, 0, NULL, &found)) return 1;  // they are elsewhere, and cuDNN knows where
  int loaded = 1;
  for (size_t i = 0; i < found.gl_pathc; i++) loaded &= dlopen(found.gl_pathv[i], RTLD_NOW) != NULL;
  return globfree(&found), loaded;
}

static void describe_card(void) {
  size_t (*version)(void) = wif_cudnn_function("cudnnGetVersion");
  if (!wif_workspaces.may_plan || !version || version() < 90800 || !engines_load(version)) return;
  nvidia.create = wif_cudnn_function("cudnnBackendCreateDescriptor");
  nvidia.set = wif_cudnn_function("cudnnBackendSetAttribute");
  nvidia.get = wif_cudnn_function("cudnnBackendGetAttribute");
  nvidia.finalize = wif_cudnn_function("cudnnBackendFinalize");
  nvidia.destroy = wif_cudnn_function("cudnnBackendDestroyDescriptor");
  char text[1024];
  void *card;
  int length = write_description(text, sizeof text);
  if (nvidia.create(DEVICE_DESCRIPTOR, &card)) return;
  if (!nvidia.set(card, DEVICE_JSON, TYPE_CHAR, length, text) && !nvidia.finalize(card)) described_card = card;
}

// cuDNN's engines take a while to load, so nothing happens before the first plan.
int wif_can_plan(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, describe_card);
  return described_card != NULL;
}

// Some engines, attention's among them, compile a kernel when their plan is finalized, and load it onto the
// card. That takes seconds and a driver. Their configuration knows the workspace already, so such a plan
// is never finalized, and we answer for it.
typedef struct { Range descriptor; int64_t workspace_bytes; } UncompiledPlan;
static void *uncompiled_plans;

static UncompiledPlan *find_uncompiled(void *descriptor) {
  wif_lock();
  UncompiledPlan *plan = wif_range_find(&uncompiled_plans, descriptor, 1);
  wif_unlock();
  return plan;
}

static int compiles_a_kernel(void *engine) {
  int notes[16], found = 0;
  int64_t count = 0;
  if (!nvidia.get(engine, ENGINE_BEHAVIOR, TYPE_BEHAVIOR, 16, &count, notes))
    while (count--) found |= notes[count] == RUNTIME_COMPILATION;
  return found;
}

static int leave_uncompiled(void *descriptor, void *config) {
  int64_t count, workspace_bytes;
  int status = nvidia.get(config, CONFIG_WORKSPACE, TYPE_INT64, 1, &count, &workspace_bytes);
  if (status) return status;
  wif_lock();
  UncompiledPlan *plan = wif_range_add(&uncompiled_plans, descriptor, 1, sizeof *plan);
  plan->workspace_bytes = workspace_bytes;
  wif_unlock();
  return SUCCESS;
}

// Such an engine adds the workspace of the algorithm that cuBLASLt picks, which only a card can tell. It
// asks while it is configured, and cuDNN configures all candidates at once, so we configure it again alone.
static int calls_cublaslt(void *engine) {
  void *config;
  if (nvidia.create(CONFIG_DESCRIPTOR, &config)) return 0;
  wif_cublaslt_asked = 0;
  if (!nvidia.set(config, CONFIG_ENGINE, TYPE_DESCRIPTOR, 1, &engine)) nvidia.finalize(config);
  nvidia.destroy(config);
  return wif_cublaslt_asked;
}

static int inspect_engine(void *plan, void *config) {
  void *engine;
  int64_t count;
  int status = SUCCESS;
  if (nvidia.create(ENGINE_DESCRIPTOR, &engine)) return SUCCESS;
  if (!nvidia.get(config, CONFIG_ENGINE, TYPE_DESCRIPTOR, 1, &count, &engine)) {
    if (compiles_a_kernel(engine)) status = leave_uncompiled(plan, config);
    else if (!wif_workspaces.cublaslt_engines) wif_workspaces.cublaslt_engines = calls_cublaslt(engine);
  }
  nvidia.destroy(engine);
  return status;
}

int cudnnBackendCreateDescriptor(int type, void **descriptor) {
  return wif_can_plan() ? nvidia.create(type, descriptor) : (*descriptor = wif_new_handle(), SUCCESS);
}

int cudnnBackendFinalize(void *descriptor) {
  return wif_can_plan() && !find_uncompiled(descriptor) ? nvidia.finalize(descriptor) : SUCCESS;
}

int cudnnBackendDestroyDescriptor(void *descriptor) {
  if (!wif_can_plan()) return SUCCESS;
  UncompiledPlan *plan = find_uncompiled(descriptor);
  if (plan) wif_lock(), wif_range_remove(&uncompiled_plans, plan), wif_unlock();
  return nvidia.destroy(descriptor);
}

static int set_card(void *descriptor, int attribute) {
  return nvidia.set(descriptor, attribute, TYPE_DESCRIPTOR, 1, &described_card);
}

// PyTorch's handle is our own, and must not reach cuDNN.
int cudnnBackendSetAttribute(void *descriptor, int attribute, int type, int64_t count, const void *values) {
  if (!wif_can_plan()) return SUCCESS;
  if (type == TYPE_HANDLE) return attribute == PLAN_HANDLE ? set_card(descriptor, PLAN_DEVICE) : SUCCESS;
  int status = SUCCESS;
  if (attribute == HEURISTICS_GRAPH) status = set_card(descriptor, HEURISTICS_DEVICE);
  if (attribute == ENGINE_GRAPH) status = set_card(descriptor, ENGINE_DEVICE);
  if (attribute == PLAN_CONFIG) status = inspect_engine(descriptor, *(void **)values);
  return status ? status : nvidia.set(descriptor, attribute, type, count, values);
}

// Where cuDNN cannot plan, there is one engine. Its every number is 0, the workspace among them.
static int get_without_cudnn(int attribute, int type, int64_t wanted, int64_t *count, void *values) {
  int number_bytes = type == TYPE_INT64 ? 8 : type == TYPE_INT32 ? 4 : 0;
  if (values) memset(values, 0, wanted * number_bytes);
  if (count) *count = number_bytes || attribute == HEURISTICS_RESULTS || attribute == CONFIG_ENGINE;
  return SUCCESS;
}

// Every size of workspace that a plan has named, each as a range of one "address".
static void *workspace_sizes;

int wif_has_workspace_between(size_t least_bytes, size_t most_bytes) {
  wif_lock();
  int found = wif_range_find(&workspace_sizes, (char *)least_bytes, most_bytes - least_bytes + 1) != NULL;
  wif_unlock();
  return found;
}

static int get_workspace(void *descriptor, int64_t *count, int64_t *size_bytes) {
  UncompiledPlan *plan = find_uncompiled(descriptor);
  int status = plan ? SUCCESS : nvidia.get(descriptor, PLAN_WORKSPACE, TYPE_INT64, 1, count, size_bytes);
  if (status) return status;
  if (plan) *size_bytes = plan->workspace_bytes;
  if (count) *count = 1;
  char *size = (char *)*size_bytes;
  wif_lock();
  if (!wif_range_find(&workspace_sizes, size, 1)) wif_range_add(&workspace_sizes, size, 1, sizeof(Range));
  wif_unlock();
  return SUCCESS;
}

int cudnnBackendGetAttribute(void *descriptor, int attribute, int type, int64_t wanted, int64_t *count, void *values) {
  if (!wif_can_plan()) return get_without_cudnn(attribute, type, wanted, count, values);
  if (attribute == PLAN_WORKSPACE && values) return get_workspace(descriptor, count, values);
  return nvidia.get(descriptor, attribute, type, wanted, count, values);
}

int cudnnBackendExecute(void) {
  wif_workspaces.unplanned += !wif_can_plan();
  return wif_launch() ? CUDNN_NOT_SUPPORTED : SUCCESS;
}
