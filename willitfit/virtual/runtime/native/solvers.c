// cuSOLVER and cuFFT. PyTorch's own code runs round them, so its copies of the input are exact.
#include "workspaces.h"
#include <dlfcn.h>
#include <pthread.h>

typedef void *_;  // an argument that we ignore

// cuSOLVER works out a workspace from the problem's sizes, and NVIDIA's own code is left to do so. It makes no
// handle without a card, and of a handle it asks only that one field says "initialized". That field's place
// is not published, so we try each in turn. All else is zero: the default modes, and no pointer to follow.
enum { FIELDS = 4096, CUSOLVER_NOT_SUPPORTED = 9 };
static int blank_handle[FIELDS], is_accepted;

static void initialize_blank_handle(void) {
  void *linalg = dlopen("libtorch_cuda_linalg.so", RTLD_LAZY | RTLD_NOLOAD);  // which has loaded cuSOLVER
  int (*ask)(_ handle, int rows, int columns, _ matrix, int stride, int *size) =
      dlsym(linalg, "cusolverDnSgeqrf_bufferSize");
  for (int field = 0, size; ask && field < FIELDS && !is_accepted; field++) {
    blank_handle[field] = 1;
    is_accepted = ask(blank_handle, 8, 8, NULL, 8, &size) == SUCCESS;
    blank_handle[field] = is_accepted;
  }
}

int cusolverDnCreate(void **handle) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, initialize_blank_handle);
  return is_accepted ? (*handle = blank_handle, SUCCESS) : wif_refuse("this release of cuSOLVER", CUSOLVER_NOT_SUPPORTED);
}

// cuBLAS factors a batch of small matrices with no workspace, and reports to the host.
#define FACTORS_A_BATCH(name) \
  int name(_ handle, _ rows, _ columns, _ matrices, _ stride, _ tau, int *info) { return *info = 0, wif_launch(); }
FACTORS_A_BATCH(cublasSgeqrfBatched)
FACTORS_A_BATCH(cublasDgeqrfBatched)
FACTORS_A_BATCH(cublasCgeqrfBatched)
FACTORS_A_BATCH(cublasZgeqrfBatched)

// cuFFT neither plans nor estimates without a card.
int cufftCreate(int *plan) { return *plan = 1, SUCCESS; }
int cufftXtMakePlanMany(_ plan, _ rank, _ sizes, _ in, _ in_stride, _ in_distance, _ in_type, _ out, _ out_stride,
                        _ out_distance, _ out_type, _ batch, size_t *workspace_bytes) {
  wif_workspaces.ffts++;
  return *workspace_bytes = 0, SUCCESS;
}
