/* An operation as NCCL calls.
 *
 * All members must make matching calls, so the choice of calls rests only on what they all know.
 * Whether the parts of an all-gather are equal is such a fact; whether one rank holds them in a
 * list is not, so that rank goes through a scratch buffer. */
#ifndef OST_BACKENDS_NCCL_PLAN_H
#define OST_BACKENDS_NCCL_PLAN_H

#include "backends/nccl/library.h"
#include "core/op.h"

typedef struct {
    ost_kind kind; /* one that NCCL has a function for */
    int root;      /* or peer */
    const char *send;
    char *recv;
    size_t bytes; /* of one member's part */
} ost_nccl_call;

typedef struct {
    const ost_op *op;
    ost_nccl_call *calls;
    size_t count;
    char *scratch;
    ost_nccl_call only;
} ost_nccl_plan;

/* These two need the device's context current. The plan must not move in between. */

/* Lists the calls, and queues on `stream` the copies that precede them. `partner` is the peer's
 * rank in a pair's communicator. ost_nccl_plan_finish must follow, even after a failure. */
OST_CHECKED ost_status ost_nccl_plan_begin(ost_nccl_plan *plan, const ost_op *op, int partner,
                                           CUstream stream, ost_error *error);
/* Queues the copies that follow the calls, and frees the plan. */
OST_CHECKED ost_status ost_nccl_plan_finish(ost_nccl_plan *plan, CUstream stream, ost_error *error);

/* Makes the calls. The caller has opened an NCCL group. */
ncclResult_t ost_nccl_plan_issue(const ost_nccl_plan *plan, ncclComm_t comm, CUstream stream);

#endif
