/* A second watchdog, for when the first is stuck.
 *
 * The watchdog calls the CUDA driver with a communicator's lock held, and so does a thread that
 * polls or waits for a task. Such a call can block behind a kernel that waits for a lost peer, and
 * then nothing would abort that kernel. The backstop thread makes no call to the driver and waits
 * for no communicator's lock. It cannot tell which kernel is stuck. So once a call has blocked for
 * the longest timeout of anything in flight, it aborts every transport that has work in flight. */
#ifndef OST_BACKENDS_NCCL_BACKSTOP_H
#define OST_BACKENDS_NCCL_BACKSTOP_H

#include "backends/nccl/transport.h"

/* Everything here needs the communicator's lock. */

/* Guards a connected transport until it is closed, unless that is done already. */
OST_CHECKED ost_status ost_nccl_backstop_add(ost_transport *transport, ost_comm *owner,
                                             ost_error *error);
void ost_nccl_backstop_remove(const ost_transport *transport);

/* Sets the error of a transport whose `aborted_after` is not 0. */
void ost_nccl_backstop_explain(const ost_transport *transport, ost_error *error);

/* These two enclose calls to the driver. */
static inline void ost_nccl_driver_call_begin(ost_transport *transport)
{
    atomic_store_explicit(&transport->driver_calls, transport->driver_calls + 1,
                          memory_order_release);
}
void ost_nccl_driver_call_end(ost_transport *transport);

#endif
