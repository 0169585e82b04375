/* What the backend needs of Gloo. Gloo has no C interface, so python/backends/gloo.c provides this
 * through torch. */
#ifndef OST_BACKENDS_GLOO_BINDING_H
#define OST_BACKENDS_GLOO_BINDING_H

#include "messaging/inflight.h"

/* Helper threads call these, with no lock held. Each may block. */
typedef struct {
    /* Waits for no peer. `id` is a string that only this context's members use. */
    ost_status (*create)(const char *id, int32_t position, int32_t size, void **context,
                         ost_error *error);
    ost_status (*connect)(void *context, ost_error *error);
    /* Starts the sends and receives, and waits for them all. A failure sets `peer` to the position
     * at which the connection broke, if it did. The memory then stays in use until `destroy`. */
    ost_status (*exchange)(void *context, const ost_msg_call *calls, int count, int32_t *peer,
                           ost_error *error);
    /* Makes other threads' `connect` and `exchange` fail, whether or not they have begun. */
    void (*abort)(void *context);
    void (*destroy)(void *context);
} ost_gloo_binding;

#endif
