// What nccl.c asks of collectives.c: to move and reduce the bytes of messages.
#pragma once
#include "runtime.h"

// NCCL's own numbers. An operation from SCALED_SUM on is a sum with a factor, made at run time.
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, E4M3, E5M2, TYPE_COUNT };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, SCALED_SUM };

// Each of `count` sources is what `copies` ranks hold.
typedef struct { const char *sources[MAX_CARDS]; int count, copies; } Operands;

size_t wif_item_bytes(int type);
int wif_scaled_sum(const void *factor, int type);
void wif_deliver(char *to, const char *from, size_t size);
void wif_deliver_unknown(char *to, size_t size);
void wif_reduce(char *to, const Operands *operands, size_t items, int type, int operation);
