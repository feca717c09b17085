// The calls to NVIDIA's libraries that have outputs. PyTorch allocates cuBLAS's workspaces itself, so
// those are exact. cudnn_plans.c has the workspaces of convolutions.
#include "workspaces.h"
#include <string.h>

typedef void *_;  // an argument that we ignore

Workspaces wif_workspaces;
__thread int wif_cublaslt_asked;

int cublasCreate_v2(void **handle) { return *handle = wif_new_handle(), SUCCESS; }
int cublasGetMathMode(_ handle, int *mode) { return *mode = 0, SUCCESS; }
int cublasGetPointerMode_v2(_ handle, int *mode) { return *mode = 0, SUCCESS; }
int cublasLtCreate(void **handle) { return *handle = wif_new_handle(), SUCCESS; }
int cublasLtDestroy(void) { return SUCCESS; }
int cublasLtMatmulDescCreate(void **descriptor) { return *descriptor = wif_new_handle(), SUCCESS; }
int cublasLtMatmulPreferenceCreate(void **descriptor) { return *descriptor = wif_new_handle(), SUCCESS; }
int cublasLtMatrixLayoutCreate(void **descriptor) { return *descriptor = wif_new_handle(), SUCCESS; }

int cublasLtMatmulAlgoGetHeuristic(_ handle, _ operation, _ a, _ b, _ c, _ d, _ preference, int wanted,
                                   void *results, int *found) {
  enum { RESULT_BYTES = 96 };  // sizeof(cublasLtMatmulHeuristicResult_t)
  memset(results, 0, RESULT_BYTES);
  wif_cublaslt_asked = 1;
  return *found = 1, SUCCESS;
}

const char *cudaGetErrorString(int error);
const char *cusparseGetErrorString(void) { return cudaGetErrorString(NOT_SUPPORTED); }

// NVIDIA's profiling library can crash without a real driver, even when only asked for a message.
int cuptiGetVersion(uint32_t *version) { return *version = 0, SUCCESS; }
int cuptiGetResultString(int status, const char **text) { return *text = "no kernels run on the virtual GPU", SUCCESS; }

int cudnnCreate(void **handle) { return *handle = wif_new_handle(), SUCCESS; }
int cudnnGetStream(_ handle, void **stream) { return *stream = NULL, SUCCESS; }

// The legacy interface to convolutions, which wants a card. PyTorch takes it only when told to.
typedef struct { int algorithm, status; float ms; size_t workspace_bytes; int deterministic, math, reserved[3]; } Choice;

static int choose(int *found, Choice *choices) {
  wif_workspaces.legacy_convolutions++;
  enum { FMA_MATH = 3 };  // the one kind of arithmetic that PyTorch accepts whether TF32 is on or off
  *choices = (Choice){.deterministic = 1, .math = FMA_MATH};
  return *found = 1, SUCCESS;
}

#define CONVOLUTION(pass)                                                                                    \
  int cudnnGetConvolution##pass##Algorithm_v7(_ handle, _ a, _ b, _ c, _ d, int wanted, int *found,          \
                                              Choice *choices) { return choose(found, choices); }            \
  int cudnnFindConvolution##pass##AlgorithmEx(_ handle, _ a, _ b, _ c, _ d, _ e, _ f, _ g, int wanted,       \
                                              int *found, Choice *choices) { return choose(found, choices); } \
  int cudnnGetConvolution##pass##WorkspaceSize(_ handle, _ a, _ b, _ c, _ d, _ e, size_t *size) {             \
    return *size = 0, SUCCESS;                                                                               \
  }
CONVOLUTION(Forward)
CONVOLUTION(BackwardData)
CONVOLUTION(BackwardFilter)

// Batch norm takes a workspace only in the mode that PyTorch chooses for training in channels-last format.
#define BATCH_NORM(name, ...)                                                         \
  int cudnnGetBatchNormalization##name(_ handle, int mode, __VA_ARGS__, size_t *size) { \
    enum { SPATIAL_PERSISTENT = 2 };                                                  \
    wif_workspaces.batch_norms += mode == SPATIAL_PERSISTENT;                         \
    return *size = 0, SUCCESS;                                                        \
  }
BATCH_NORM(ForwardTrainingExWorkspaceSize, _ a, _ b, _ c, _ d, _ e, _ f)
BATCH_NORM(BackwardExWorkspaceSize, _ a, _ b, _ c, _ d, _ e, _ f, _ g, _ h)
BATCH_NORM(TrainingExReserveSpaceSize, _ a, _ b, _ c)

static int no_ctc_workspace(size_t *size) { return wif_workspaces.ctc_losses++, *size = 0, SUCCESS; }
int cudnnGetCTCLossWorkspaceSize(_ handle, _ a, _ b, _ c, _ d, _ e, _ f, _ g, size_t *size) { return no_ctc_workspace(size); }
int cudnnGetCTCLossWorkspaceSize_v8(_ handle, _ a, _ b, _ c, _ d, size_t *size) { return no_ctc_workspace(size); }
