/* An operation as a list of NCCL calls.
 *
 * All members must make matching calls, so the choice of calls depends only on what they all know.
 * They all know whether the parts of an all-gather are equal. They do not know whether one rank
 * holds the parts in a list, so that rank copies through a scratch buffer.
 *
 * Gather, scatter and all-to-all are the exception. No member knows whether the others' parts are
 * equal, so ncclGather, ncclScatter or ncclAlltoAll on one member may face sends and receives on
 * another. That works only where NCCL expands those calls into the very same sends and receives:
 *
 * - 2.28 to 2.30 do (taskAppend in enqueue.cc). They drop an empty call, as we drop an empty send,
 *   and skip the copy of a root that is in place. Their one other path, the copy engine, needs
 *   buffers in a registered window besides CTAPolicy, and we register none.
 * - Later versions need not. They cap the channels of those calls, but not of a plain send, by
 *   maxCTAs, so the two ends could split a message differently; and NCCL_SYM_KERNEL can select a
 *   collective kernel for ncclAlltoAll. With those versions we always send and receive.
 * - We also send and receive under NCCL_CHECK_MODE, where a collective call can wait for all
 *   members to make it. */
#ifndef OST_BACKENDS_NCCL_CALLS_H
#define OST_BACKENDS_NCCL_CALLS_H

#include "backends/nccl/average.h"
#include "backends/nccl/library.h"
#include "op/op.h"

typedef struct {
    ost_kind kind; /* one that NCCL has a function for */
    int root;      /* or peer */
    const char *send;
    char *recv;
    size_t bytes; /* of one member's part */
} ost_nccl_call;

typedef struct {
    const ost_op *op; /* what the calls do; for an integer average, its sum */
    ost_nccl_average *average;
    ost_nccl_call *calls;
    size_t count;
    char *joined; /* the scratch, if the parts of a list go through it */
    ost_nccl_call only;
} ost_nccl_call_list;

/* The device memory that the calls need besides the tensors. */
size_t ost_nccl_scratch_bytes(const ost_op *op);

/* These two need the device's context current. The list must keep its address in between. */

/* Lists the calls, and queues on `stream` the work that precedes them. `partner` is the peer's
 * rank in a pair's communicator. ost_nccl_calls_finish must follow, even after a failure. */
OST_CHECKED ost_status ost_nccl_calls_begin(ost_nccl_call_list *list, const ost_op *op, int partner,
                                            char *scratch, CUstream stream, ost_error *error);
/* Queues the work that follows the calls, and frees the list. */
OST_CHECKED ost_status ost_nccl_calls_finish(ost_nccl_call_list *list, CUstream stream,
                                             ost_error *error);

/* Makes the calls. The caller has opened an NCCL group. */
ncclResult_t ost_nccl_calls_enqueue(const ost_nccl_call_list *list, ncclComm_t comm,
                                    CUstream stream);
/* The same for one call on 64-bit words, which sums them if it reduces. */
ncclResult_t ost_nccl_enqueue_words(const ost_nccl_call *call, ncclComm_t comm, CUstream stream);

#endif
