// A library of its own, which takes the name of NVIDIA's cuBLASLt. cuDNN opens that by name, and drops its
// FFT and Winograd engines without a word if it gets no answer, as it does from NVIDIA's with no card.
// It finds the answers in libraries.c, because this library is linked against the runtime.
#include "runtime.h"
#include <dlfcn.h>

// NVIDIA's library is loaded too, by its path, and comes first in a search of the whole process.
size_t cublasLtGetVersion(void) { return ((size_t(*)(void))dlsym(RTLD_DEFAULT, "cublasLtGetVersion"))(); }
