/* Enqueues accepted requests with NCCL, as one NCCL group.
 *
 * The first call of a kind and size may make NCCL connect, which blocks until the peers call too. A
 * helper thread makes such calls, so that Ctrl-C and the timeout still work. */
#ifndef OST_BACKENDS_NCCL_ENQUEUE_H
#define OST_BACKENDS_NCCL_ENQUEUE_H

#include "comm/backend.h"

/* The `launch` of the backend's table. */
OST_CHECKED ost_status ost_nccl_launch(ost_request *const *requests, size_t count,
                                       ost_waiter *waiter, ost_error *error);

#endif
