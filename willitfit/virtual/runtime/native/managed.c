// Managed memory, which paged optimizers use. The driver keeps it on the card while there is room, and
// moves it to the host's RAM when there is not. So it is counted apart, and never fills the card.
#include "runtime.h"
#include <sys/mman.h>

static void *allocations;
size_t wif_managed_bytes, wif_managed_peak_bytes;

int cudaMallocManaged(void **pointer, size_t size) {
  *pointer = NULL;
  if (!size) return SUCCESS;
  wif_open_context(wif_current_slot());
  void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return wif_fail(OUT_OF_MEMORY);
  wif_lock();
  wif_range_add(&allocations, start, size, sizeof(Range));
  wif_managed_bytes += size;
  if (wif_managed_bytes > wif_managed_peak_bytes) wif_managed_peak_bytes = wif_managed_bytes;
  wif_unlock();
  return *pointer = start, SUCCESS;
}

// False if the pointer is not to managed memory.
int wif_free_managed(void *pointer) {
  wif_lock();
  Range *range = wif_range_find(&allocations, pointer, 1);
  int is_managed = range != NULL;
  if (range) {
    wif_managed_bytes -= range->end - range->start;
    munmap(range->start, range->end - range->start);
    wif_range_remove(&allocations, range);
  }
  wif_unlock();
  return is_managed;
}

int cudaMemPrefetchAsync(void) { return SUCCESS; }
int cudaMemPrefetchAsync_v2(void) { return SUCCESS; }
int cudaMemAdvise(void) { return SUCCESS; }
int cudaMemAdvise_v2(void) { return SUCCESS; }
