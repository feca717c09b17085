// NCCL, within one process. The ranks of a communicator are either all here, one on each card, as in
// DataParallel; or one is here, as in DDP and FSDP, and the others are taken to hold what it holds.
// NCCL's own buffers, which PyTorch's counters never see, take no memory.
#include "collectives.h"
#include <stdlib.h>
#include <string.h>

enum { NCCL_SYSTEM_ERROR = 2, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE = 5, NO_COLOR = -1, EVERY_RANK = -1 };
typedef enum { BROADCAST, REDUCE, REDUCE_SCATTER, GATHER, ALL_TO_ALL } Kind;
typedef struct { Kind kind; const char *in; char *out; size_t items; int type, operation, root; } Call;

// The calls of ranks that are all here wait until the last has been made.
typedef struct { Call calls[MAX_CARDS]; unsigned waiting; int members; } Meeting;
typedef struct { int rank, size; Meeting *meeting; } Communicator;
typedef struct { char bytes[128]; } UniqueId;

const char *ncclGetErrorString(void) { return "the virtual GPU does not support this use of NCCL"; }
int ncclGetUniqueId(UniqueId *id) { return *id = (UniqueId){0}, SUCCESS; }

static int create(Communicator **made, int rank, int size, Meeting *meeting) {
  if (rank < 0 || rank >= size) return NCCL_INVALID_ARGUMENT;
  if (!(*made = malloc(sizeof **made))) return NCCL_SYSTEM_ERROR;
  return **made = (Communicator){rank, size, meeting}, SUCCESS;
}

int ncclCommInitRank(Communicator **made, int size, UniqueId id, int rank) { return create(made, rank, size, NULL); }
int ncclCommInitRankConfig(Communicator **made, int size, UniqueId id, int rank) { return create(made, rank, size, NULL); }
int ncclCommInitRankScalable(Communicator **made, int size, int rank) { return create(made, rank, size, NULL); }

int ncclCommInitAll(Communicator **made, int size) {
  if (size < 1 || size > MAX_CARDS) return NCCL_INVALID_ARGUMENT;
  Meeting *meeting = calloc(1, sizeof *meeting);
  if (!meeting) return NCCL_SYSTEM_ERROR;
  meeting->members = size;
  for (int rank = 0; rank < size; rank++)
    if (create(made + rank, rank, size, meeting)) return NCCL_SYSTEM_ERROR;
  return SUCCESS;
}

// NCCL learns the size of a subgroup by asking all ranks. Here ranks/process_groups.py tells it.
int wif_subgroup_size;

int ncclCommSplit(Communicator *parent, int color, int rank, Communicator **made) {
  return color == NO_COLOR ? (*made = NULL, SUCCESS) : create(made, rank, wif_subgroup_size, NULL);
}

int ncclCommDestroy(Communicator *comm) {
  if (comm && comm->meeting && !--comm->meeting->members) free(comm->meeting);
  return free(comm), SUCCESS;
}

int ncclCommAbort(Communicator *comm) { return ncclCommDestroy(comm); }
int ncclCommFinalize(void) { return SUCCESS; }
int ncclCommGetAsyncError(Communicator *comm, int *error) { return *error = SUCCESS, SUCCESS; }
int ncclCommCount(Communicator *comm, int *size) { return *size = comm->size, SUCCESS; }
int ncclCommUserRank(Communicator *comm, int *rank) { return *rank = comm->rank, SUCCESS; }
int ncclCommRegister(Communicator *comm, void *buffer, size_t size, void **handle) { return *handle = buffer, SUCCESS; }
int ncclCommDeregister(void) { return SUCCESS; }
int ncclRedOpDestroy(void) { return SUCCESS; }
int ncclRedOpCreatePreMulSum(int *operation, const void *factor, int type) {
  return *operation = wif_scaled_sum(factor, type), SUCCESS;
}

// Fill the output of one rank. `calls` holds the `count` calls that were made: every rank's, or one.
static void serve(int rank, int size, const Call *calls, int count) {
  const Call *call = calls + rank % count;
  size_t bytes = call->items * wif_item_bytes(call->type);
  size_t own_part = call->kind == REDUCE_SCATTER || call->kind == ALL_TO_ALL ? rank * bytes : 0;
  if (call->kind == BROADCAST) {
    const char *from = calls[call->root % count].in;
    if (from) wif_deliver(call->out, from, bytes);
    else wif_deliver_unknown(call->out, bytes);
  } else if (call->root != EVERY_RANK && call->root != rank) {
    return;
  } else if (call->kind == GATHER || call->kind == ALL_TO_ALL) {
    for (int peer = 0; peer < size; peer++) wif_deliver(call->out + peer * bytes, calls[peer % count].in + own_part, bytes);
  } else if (call->kind == REDUCE && call->root == EVERY_RANK && call != calls) {
    wif_deliver(call->out, calls->out, bytes);  // the first rank's result may have replaced its input
  } else {
    Operands operands = {.count = count, .copies = size / count};
    for (int peer = 0; peer < count; peer++) operands.sources[peer] = calls[peer].in + own_part;
    wif_reduce(call->out, &operands, call->items, call->type, call->operation);
  }
}

static int submit(Communicator *comm, Call call) {
  if (call.type < 0 || call.type >= TYPE_COUNT || call.root >= comm->size) return NCCL_INVALID_ARGUMENT;
  Meeting *meeting = comm->meeting;
  if (!meeting) return serve(comm->rank, comm->size, &call, 1), SUCCESS;
  if (meeting->waiting >> comm->rank & 1) return meeting->waiting = 0, NCCL_INVALID_USAGE;
  meeting->calls[comm->rank] = call;
  meeting->waiting |= 1 << comm->rank;
  if (meeting->waiting == (1u << comm->size) - 1) {
    for (int rank = 0; rank < comm->size; rank++) serve(rank, comm->size, meeting->calls, comm->size);
    meeting->waiting = 0;
  }
  return SUCCESS;
}

#define MESSAGE const char *in, char *out, size_t items, int type
#define SUBMIT(kind, operation, root) return submit(comm, (Call){kind, in, out, items, type, operation, root})
int ncclBroadcast(MESSAGE, int root, Communicator *comm) { SUBMIT(BROADCAST, 0, root); }
int ncclReduce(MESSAGE, int operation, int root, Communicator *comm) { SUBMIT(REDUCE, operation, root); }
int ncclAllReduce(MESSAGE, int operation, Communicator *comm) { SUBMIT(REDUCE, operation, EVERY_RANK); }
int ncclReduceScatter(MESSAGE, int operation, Communicator *comm) { SUBMIT(REDUCE_SCATTER, operation, EVERY_RANK); }
int ncclGather(MESSAGE, int root, Communicator *comm) { SUBMIT(GATHER, 0, root); }
int ncclAllGather(MESSAGE, Communicator *comm) { SUBMIT(GATHER, 0, EVERY_RANK); }
int ncclAlltoAll(MESSAGE, Communicator *comm) { SUBMIT(ALL_TO_ALL, 0, EVERY_RANK); }
int ncclBcast(char *buffer, size_t items, int type, int root, Communicator *comm) {
  return ncclBroadcast(buffer, buffer, items, type, root, comm);
}

// Where ranks exchange messages in one group of calls, a peer sends what this rank sent first. What a
// peer sends on its own, as a stage of a pipeline does, is not known.
static __thread struct { int depth; const char *sent; size_t sent_bytes; } group;

int ncclGroupStart(void) { return group.depth++, SUCCESS; }

int ncclGroupEnd(void) {
  if (group.depth && !--group.depth) group.sent = NULL;
  return SUCCESS;
}

int ncclSend(const char *in, size_t items, int type, int peer, Communicator *comm) {
  if (comm->meeting) return NCCL_INVALID_USAGE;
  if (group.depth && !group.sent) group.sent = in, group.sent_bytes = items * wif_item_bytes(type);
  return SUCCESS;
}

int ncclRecv(char *out, size_t items, int type, int peer, Communicator *comm) {
  if (comm->meeting) return NCCL_INVALID_USAGE;
  size_t bytes = items * wif_item_bytes(type);
  if (group.sent && group.sent_bytes == bytes) wif_deliver(out, group.sent, bytes);
  else wif_deliver_unknown(out, bytes);
  return SUCCESS;
}
