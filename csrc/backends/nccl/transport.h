/* One NCCL communicator, and the operations that are in flight on it.
 *
 * NCCL blocks its caller while it initialises, connects and tears down, and has no timeout for any
 * of these. So each runs on a helper thread, which a caller can abandon. */
#ifndef OST_BACKENDS_NCCL_TRANSPORT_H
#define OST_BACKENDS_NCCL_TRANSPORT_H

#include <pthread.h>

#include "backends/nccl/calls.h"
#include "backends/nccl/options.h"
#include "base/clock.h"
#include "comm/backend.h"
#include "device/graphs.h"

/* How long an error that a peer may have caused is delayed, so that the core can name the peer. */
#define OST_NCCL_GRACE_PERIOD (300 * OST_MILLISECOND)
/* How long a helper thread sleeps between two looks. */
#define OST_NCCL_POLL (200 * OST_MICROSECOND)

typedef enum {
    OST_NCCL_WORK_ACCEPTED, /* it belongs to the launching thread, and keeps the transport alive */
    OST_NCCL_WORK_RUNNING,  /* `done` is recorded behind it */
    OST_NCCL_WORK_CAPTURED, /* it went into a CUDA graph, and runs only when that is replayed */
    OST_NCCL_WORK_NOT_LAUNCHED, /* nothing of it is on the device */
} ost_nccl_work_state;

/* A work item: this backend's state for one request. Items are recycled, with their events. */
typedef struct ost_nccl_work {
    struct ost_nccl_work *next;
    struct ost_nccl_work *next_in_batch; /* of those launched together with it */
    ost_transport *transport;
    ost_request *request;
    _Atomic ost_nccl_work_state state;
    CUevent ready, done;
    CUstream stream; /* that it is launched on */
    ost_nccl_call_list call_list;
    bool frees_scratch;
    ost_cuda_position *fork; /* of a batch's first item, if the batch becomes a graph's branch */
    /* See comparison.h. */
    bool compares;
    ost_digest digest;
    ost_nccl_call comparison; /* `recv` is NULL unless a result is still to be read */
} ost_nccl_work;

typedef struct {
    /* Each has an entry for sends and one for receives. */
    uint64_t connected[2]; /* as `connected_collectives` */
    uint64_t calls[2];     /* counted only if `nccl_only`; a rank's own entry counts collectives */
} ost_nccl_peer;

/* A member's progress in each lane. It tells whom an operation waits for, which NCCL cannot say. */
typedef struct {
    _Alignas(64) _Atomic uint64_t accepted[2];
    _Atomic uint64_t finished[2];
    _Atomic bool connected, aborted;
} ost_nccl_counters;

/* The memory that the members share. If they have no shared memory, each member has a private copy,
 * in which only its own counters advance. */
typedef struct {
    ncclUniqueId id;
    _Atomic bool any_aborted;
    ost_nccl_counters of[];
} ost_nccl_shared;

/* See registration.h. */
typedef struct ost_nccl_registration {
    struct ost_nccl_registration *next;
    char *data;
    void *handle;
    void (*release)(void *context);
    void *context;
} ost_nccl_registration;

typedef enum { OST_NCCL_CONNECTING, OST_NCCL_READY, OST_NCCL_BROKEN } ost_nccl_state;

struct ost_transport {
    /* Constant. */
    int32_t size, position, sender;
    bool pairwise, no_shared_memory, checks;
    bool nccl_only;          /* the members share neither memory nor an OOB channel */
    int64_t failure_latency; /* how long news of a failure takes to reach the peers */
    CUcontext context;
    ncclUniqueId id;
    ncclUniqueId ids[OST_MAX_UNIQUE_IDS]; /* from `id` on, if there are several */
    int id_count;
    ost_nccl_options options; /* NCCL keeps a pointer to the name in it */
    ost_nccl_config config;

    /* Constant once `state` has left OST_NCCL_CONNECTING. */
    _Atomic ost_nccl_state state;
    ncclComm_t comm; /* NULL if this rank is the only member */
    CUstream own_stream;
    ost_status outcome; /* of connecting, with the details in `fault` */

    /* Under the lock of the core's ost_comm until the close, and the teardown thread's after it. */
    ost_nccl_shared *shared;
    ost_nccl_work *oldest, *newest, *spare;
    ost_digest uncompared; /* of the calls since the last comparison */
    bool is_due;
    ost_error fault;
    int64_t report_fault_at; /* when to report `fault` if no peer is blamed by then; else 0 */
    unsigned teardown_generation;

    ost_graph_node last_branch; /* the capturing thread's */

    /* See backstop.h. */
    ost_transport *next_guarded;
    ost_comm *owner;               /* NULL until it is guarded */
    _Atomic int64_t timeout;       /* of the last request */
    _Atomic unsigned driver_calls; /* odd during one that is made under the owner's lock */
    unsigned driver_calls_seen;
    int64_t blocked_for;
    _Atomic int64_t aborted_after; /* how long the driver had blocked, if the backstop aborted */

    /* The core, and the threads that connect or abort. The last to let go starts the teardown. */
    _Atomic int references;
    _Atomic bool initialising; /* the connecting thread is inside NCCL, where nothing can stop it */
    _Atomic bool is_in_handshake; /* it waits for the peer, and an abort would stop it */

    /* Each is set once, by any thread. */
    _Atomic bool faulted; /* no request may count as finished any more */
    _Atomic bool has_graphs, must_abort, is_ending;
    _Atomic bool closed; /* no thread may enter NCCL any more */
    _Atomic bool ended;  /* NCCL has released the communicator */

    pthread_mutex_t call_lock;            /* NCCL allows one thread at a time in a communicator */
    ost_nccl_registration *registrations; /* under `call_lock` */
    /* The connected cache, under `call_lock`: a bit for each power of two in size at which a call
     * has been made. */
    uint64_t connected_collectives[OST_ALL_TO_ALL];
    ost_nccl_peer peers[];
};

/* The `prepare`, `offer_id` and `open` of the backend's table. */

/* Writes a new unique id to the area, unless this rank is the only member. */
OST_CHECKED ost_status ost_nccl_prepare(const ost_transport_params *params, ost_error *error);
bool ost_nccl_offer_id(const ost_transport_params *params, char id[OST_UNIQUE_ID_BYTES]);
/* Starts connecting. */
OST_CHECKED ost_status ost_nccl_open(const ost_transport_params *params, ost_transport **opened,
                                     ost_error *error);

/* As ost_nccl_check_remote, for a call on this transport. If the members share only NCCL, the core
 * cannot find a lost peer, so NCCL's error is reported with no grace period. */
OST_CHECKED ost_status ost_nccl_check_on(const ost_transport *transport, ncclResult_t result,
                                         const char *action, ost_error *error);

/* Waits until a call that returned "in progress" is over, or the transport is closed. Its
 * status is as ost_nccl_check_on's. */
OST_CHECKED ost_status ost_nccl_await_call(ost_transport *transport, const char *action,
                                           ost_error *error);

#endif
