// How many cards there are, which one each thread is using, and how they reach each other.
#include "runtime.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

int wif_cards_were_counted;
static int visible_count, slots[MAX_CARDS];
static __thread int current;

// As CUDA does, read the variable once, at the first call, and stop at the first entry that is no card.
// A single card is never hidden: scripts often name a card of the machine that they were written on.
static void find_visible(void) {
  const char *list = wif_card.count > 1 ? getenv("CUDA_VISIBLE_DEVICES") : NULL;
  wif_cards_were_counted = 1;
  if (!list)
    for (; visible_count < wif_card.count; visible_count++) slots[visible_count] = visible_count;
  for (int slot, length, taken = 0; list && sscanf(list, "%d%n", &slot, &length) == 1;) {
    if (slot < 0 || slot >= wif_card.count || taken >> slot & 1) break;
    taken |= 1 << slot;
    slots[visible_count++] = slot;
    list += length + (list[length] == ',');
  }
}

static int device_count(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_visible);
  return visible_count;
}

int wif_slot_of(int device) { return 0 <= device && device < device_count() ? slots[device] : -1; }
int wif_current_device(void) { return current; }
int wif_current_slot(void) { return device_count(), slots[current]; }

int cudaGetDeviceCount(int *count) { return *count = device_count(), SUCCESS; }
int cudaGetDevice(int *device) { return *device = current, SUCCESS; }

// Since CUDA 12 this makes the card's context, which is why merely selecting a card costs memory.
int cudaSetDevice(int device) {
  if (wif_slot_of(device) < 0) return wif_fail(INVALID_DEVICE);
  current = device;
  return wif_open_context(slots[device]), SUCCESS;
}

int cudaDeviceGetPCIBusId(char *id, int size, int device) {
  if (wif_slot_of(device) < 0) return wif_fail(INVALID_DEVICE);
  return snprintf(id, size, "0000:%02X:00.0", slots[device]), SUCCESS;
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  if (wif_slot_of(device) < 0 || wif_slot_of(peer) < 0) return wif_fail(INVALID_DEVICE);
  return *can = device != peer, SUCCESS;
}

int cudaDeviceEnablePeerAccess(int peer) { return wif_slot_of(peer) < 0 ? wif_fail(INVALID_DEVICE) : SUCCESS; }
