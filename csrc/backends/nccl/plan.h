/* An operation as NCCL calls.
 *
 * All members must make matching calls, so the choice of calls rests only on what they all know.
 * Whether the parts of an all-gather are equal is such a fact; whether one rank holds them in a
 * list is not, so that rank goes through a scratch buffer.
 *
 * Gather, scatter and all-to-all are the exception. No member knows whether the others' parts are
 * equal, so ncclGather, ncclScatter or ncclAlltoAll on one may face sends and receives on another.
 * That is right only where NCCL expands those calls into the very same sends and receives:
 *
 * - 2.28 to 2.30 do (taskAppend in enqueue.cc). They drop an empty call, as we drop an empty send,
 *   and skip the copy of a root that is in place. Their one other path, the copy engine, needs
 *   buffers in a registered window besides CTAPolicy, and we register none.
 * - Later versions need not. They cap the channels of those calls, but not of a plain send, by
 *   maxCTAs, so the two ends could cut a message differently; and NCCL_SYM_KERNEL can select a
 *   collective kernel for ncclAlltoAll. There we always send and receive.
 * - So we do under NCCL_CHECK_MODE, where a collective call can wait for all members to make it. */
#ifndef OST_BACKENDS_NCCL_PLAN_H
#define OST_BACKENDS_NCCL_PLAN_H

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
    char *scratch;
    ost_nccl_call only;
} ost_nccl_plan;

/* These two need the device's context current. The plan must not move in between. */

/* Lists the calls, and queues on `stream` the work that precedes them. `partner` is the peer's
 * rank in a pair's communicator. ost_nccl_plan_finish must follow, even after a failure. */
OST_CHECKED ost_status ost_nccl_plan_begin(ost_nccl_plan *plan, const ost_op *op, int partner,
                                           CUstream stream, ost_error *error);
/* Queues the work that follows the calls, and frees the plan. */
OST_CHECKED ost_status ost_nccl_plan_finish(ost_nccl_plan *plan, CUstream stream, ost_error *error);

/* Makes the calls. The caller has opened an NCCL group. */
ncclResult_t ost_nccl_plan_issue(const ost_nccl_plan *plan, ncclComm_t comm, CUstream stream);
/* The same for one call on 64-bit words, which sums them if it reduces. */
ncclResult_t ost_nccl_issue_words(const ost_nccl_call *call, ncclComm_t comm, CUstream stream);

#endif
