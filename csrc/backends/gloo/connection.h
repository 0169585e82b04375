/* A Gloo context as a message-passing library. Gloo can only block, so a helper thread for each
 * lane makes its calls, and rings the bell when they have finished. */
#ifndef OST_BACKENDS_GLOO_CONNECTION_H
#define OST_BACKENDS_GLOO_CONNECTION_H

#include "backends/gloo/binding.h"

typedef struct ost_gloo_connection ost_gloo_connection;

/* Begins to connect. `params` must stay valid until the close. */
OST_CHECKED ost_status ost_gloo_open(const ost_gloo_binding *binding, const char *id,
                                     const ost_transport_params *params,
                                     ost_gloo_connection **opened, ost_error *error);

/* OST_STEP_FINISHED once it is connected. The next two need that. */
ost_step ost_gloo_test_connected(ost_gloo_connection *connection, ost_error *error);

/* Lane 1 is for a pair's receives. */
ost_msg_inflight *ost_gloo_inflight(ost_gloo_connection *connection, size_t lane);

/* As a backend's `has_message`. */
bool ost_gloo_probe(ost_gloo_connection *connection);

/* Aborts what is in flight, in the background. Once Gloo has let go of all memory, some thread
 * calls `on_closed`. */
void ost_gloo_close(ost_gloo_connection *connection, void (*on_closed)(void *), void *argument);

/* Whether Gloo may still write to the output of a call that has failed. */
bool ost_gloo_is_aborting(void);
/* Waits a bounded time for that to end. The abort takes the GIL, so the caller must not hold it. */
void ost_gloo_await_aborts(void);

/* As a backend's `await_teardown`. */
bool ost_gloo_await_teardown(ost_waiter *waiter);

#endif
