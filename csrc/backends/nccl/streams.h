/* The stream work before and after the NCCL calls of a launch.
 *
 * `batch` is the first of the work items that are launched together, and `next_in_batch` links
 * them. The items of one transport are adjacent. */
#ifndef OST_BACKENDS_NCCL_STREAMS_H
#define OST_BACKENDS_NCCL_STREAMS_H

#include "backends/nccl/transport.h"

/* The first later work item that has another transport, or NULL. */
static inline ost_nccl_work *ost_nccl_next_transport(const ost_nccl_work *work)
{
    ost_nccl_work *next = work->next_in_batch;
    while (next && next->transport == work->transport)
        next = next->next_in_batch;
    return next;
}

/* Chooses each work item's stream, lists its calls and queues the work that precedes them. */
OST_CHECKED ost_status ost_nccl_batch_begin(ost_nccl_work *batch, ost_error *error);

/* Switches a begun batch from the caller's streams to the transports' own, for calls that a helper
 * thread will make. The caller may abandon that thread, which must not then queue a kernel that
 * blocks the caller's stream. */
OST_CHECKED ost_status ost_nccl_batch_use_own_streams(ost_nccl_work *batch, ost_error *error);

/* Queues the work that follows the calls, and gives up the work items, whose transports may be
 * freed at once. After a failure the items stay held until the device is done, but never count as
 * finished. Returns `status`, or its own failure. */
ost_status ost_nccl_batch_complete(ost_nccl_work *batch, ost_status status, ost_error *error);

/* The `follow` and `order` of the backend's table. */
ost_step ost_nccl_follow(const ost_request *request, const ost_request *earlier, ost_error *error);
OST_CHECKED ost_status ost_nccl_order(const ost_request *request, void *stream, ost_error *error);

#endif
