/* The end of a communicator. NCCL's calls for that can block, so a thread of its own makes them. */
#ifndef OST_BACKENDS_NCCL_TEARDOWN_H
#define OST_BACKENDS_NCCL_TEARDOWN_H

#include "backends/nccl/transport.h"

/* Starts the teardown, which frees the transport. */
void ost_nccl_close(ost_transport *transport, bool abort);
/* The `await_teardown` of the backend's table. */
bool ost_nccl_await_teardown(ost_waiter *waiter);

/* Tells the members on this host that they may get garbage. The transport must be open. */
static inline void ost_nccl_publish_abort(const ost_transport *transport)
{
    transport->shared->of[transport->position].aborted = true;
    transport->shared->any_aborted = true;
}

/* Starts to abort NCCL's communicator ahead of the teardown. The core must still hold its
 * reference. False if no thread can be started. */
bool ost_nccl_start_abort(ost_transport *transport);

/* These two block, and need the transport's context. */

/* Destroys or aborts NCCL's communicator, or waits for the thread that does. */
void ost_nccl_end_comm(ost_transport *transport);
/* Drops a reference, and after the last runs the teardown. */
void ost_nccl_release(ost_transport *transport);

/* Unlists a buffer that NCCL no longer has registered, and lets go of its memory. */
void ost_nccl_registration_forget(ost_nccl_registration **place);

#endif
