/* The interface of a backend.
 *
 * A transport connects either all members of a group, for its collectives, or one pair of them, for
 * their sends and receives. Where a pair cannot connect by itself, its sends and receives use the
 * transport of all members. The core runs the rendezvous first. Afterwards it orders the requests,
 * keeps their deadlines and watches for lost peers. Unless a function says otherwise, it is called
 * with the communicator's lock held, and must not wait for a peer. */
#ifndef OST_COMM_BACKEND_H
#define OST_COMM_BACKEND_H

#include "base/waiter.h"
#include "bootstrap/store_rendezvous.h"
#include "comm/request.h"

typedef struct ost_transport ost_transport;

typedef enum {
    OST_STEP_BLOCKED,
    OST_STEP_ADVANCED,
    OST_STEP_FINISHED,
    OST_STEP_FAILED, /* the error is set */
} ost_step;

/* Everything here stays valid until the transport is closed, and no longer. */
typedef struct {
    int32_t size, position; /* within the transport; a rank paired with itself has size 1 */
    bool pairwise;
    int32_t sender;   /* of a pair that is meant for one direction, as a position; else -1 */
    const char *name; /* for a library's logs; may be empty, and is valid only during the call */
    /* If set, `area` is private to this rank, and only its first OST_UNIQUE_ID_BYTES hold what
     * `prepare` wrote on the first member. */
    bool no_shared_memory;
    /* With no shared memory: how the members can write to each other. If it is NULL, there has been
     * no rendezvous either, so connecting may never end. */
    ost_oob *oob;
    uint64_t session_id; /* for ost_session_tag */
    bool check;          /* the job wants calls compared */
    const ost_member *members;
    /* For ost_node_local_find. `hosts` is NULL if they are unknown, or if the job wants nothing to
     * go through shared memory. */
    const ost_shm_rendezvous *shm_rendezvous;
    const uint64_t *hosts;
    void *area; /* shared_bytes of memory that the members share; zero but for what prepare wrote */
    /* If `offer_id` has made any: all unique ids, end to end, from the one in `area` on. */
    const char *ids;
    int32_t id_count;
    int32_t device;
    const void *options; /* what the user gave for this group, or NULL */
} ost_transport_params;

struct ost_backend {
    const char *name;
    bool on_device;     /* it runs on a device's streams, and has the second set of functions */
    bool needs_oob;     /* it needs the OOB channel and a session id, even within a host */
    bool objects_only;  /* it carries only barriers, objects and comparisons, as OOB messages */
    bool needs_polling; /* nothing moves, and no bell rings, unless `advance` is called */
    bool has_fast_path; /* a step with a few KiB takes about a microsecond, and calls no library */
    /* Optional if it `needs_oob`. */
    size_t (*shared_bytes)(int32_t size, bool pairwise);
    /* Optional. Runs on the first member before the others see the area. */
    ost_status (*prepare)(const ost_transport_params *params, ost_error *error);
    /* Optional. Runs on each other member before a store rendezvous, and may make one more unique
     * id. False if it makes none. */
    bool (*offer_id)(const ost_transport_params *params, char id[OST_UNIQUE_ID_BYTES]);
    /* Runs once every member has arrived, or at once if there is no rendezvous. */
    ost_status (*open)(const ost_transport_params *params, ost_transport **opened,
                       ost_error *error);
    /* Takes a bounded step with the oldest collective, the oldest send or the oldest receive.
     * OST_CONNECT finishes once the transport is ready for use. */
    ost_step (*advance)(ost_transport *transport, ost_request *request, ost_error *error);
    /* Whether a blocked request is waiting for that member. It is not called if the members share
     * no memory, and is optional if the backend `needs_oob`. */
    bool (*awaits)(const ost_transport *transport, const ost_request *request, int32_t member);
    /* For a pair with no receive pending: whether the peer has begun a send, so that a receive
     * would match at once. Not for backends that are `on_device`. */
    bool (*has_message)(ost_transport *transport);
    /* After it, the backend touches no request unless it has set OST_HELD_BY_BACKEND. */
    void (*close)(ost_transport *transport, bool abort);
    /* No lock is held. Waits a bounded time for closed transports to be torn down. False if the
     * waiter is interrupted. Optional unless the backend is `on_device`. */
    bool (*await_teardown)(ost_waiter *waiter);

    /* The rest is for backends that are `on_device`, and NULL for the others. There `advance` only
     * finds out whether a launched request has finished. If the members' digests do not add up to
     * zero, it sets the request's `agreement`, and stays blocked until the core clears that. */

    /* No lock is held for these three. The device memory that an operation needs besides its
     * tensors; setting a request's `scratch`; and freeing that if `launch` has not taken it. */
    size_t (*scratch_bytes)(const ost_op *op);
    ost_status (*allocate_scratch)(ost_request *request, size_t bytes, ost_error *error);
    void (*free_scratch)(ost_request *request);
    /* Readies a request on a connected transport. `launch` always follows, even after a close. */
    ost_status (*accept)(ost_transport *transport, ost_request *request, ost_error *error);
    /* No lock is held. Puts the requests on their streams as one unit, and may wait for peers to
     * do so. It gives up when one of their transports is closed. */
    ost_status (*launch)(ost_request *const *requests, size_t count, ost_waiter *waiter,
                         ost_error *error);
    /* Makes `stream` wait for a launched request that is unfinished or captured. */
    ost_status (*make_stream_wait)(const ost_request *request, void *stream, ost_error *error);
    /* Makes an accepted request, unless it is being captured, start after `earlier` has finished.
     * Only the lock of `earlier` is held. OST_STEP_BLOCKED while that is yet to be launched. */
    ost_step (*order_after)(const ost_request *request, const ost_request *earlier,
                            ost_error *error);
    /* OST_STEP_FAILED if a transport with no request has broken, else OST_STEP_BLOCKED. */
    ost_step (*check_async_error)(ost_transport *transport, ost_error *error);
};

#endif
