/* One operation on its way through a communicator. */
#ifndef OST_COMM_REQUEST_H
#define OST_COMM_REQUEST_H

#include <pthread.h>
#include <stdatomic.h>

#include "op/digest.h"
#include "record/site.h"

typedef struct ost_backend ost_backend;
typedef struct ost_comm ost_comm;
typedef struct ost_lane ost_lane;

/* A request and the memory that its operation points to must live while anyone holds it. */
enum {
    OST_HELD_BY_CALLER = 1,
    OST_HELD_BY_QUEUE = 2,   /* from posting until it finishes or fails */
    OST_HELD_BY_BACKEND = 4, /* until the backend has let go, which after a failure is later */
    OST_REQUEST_FAILED = 8,
};

/* When a collective waits for the earlier collectives of other groups; see ordering.h. */
typedef enum { OST_ORDER_NEVER, OST_ORDER_INTER_NODE, OST_ORDER_ALWAYS } ost_ordering;

/* Whether a barrier or object bypasses the store; see backends/store/bypass.h. The caller and the
 * backend change it in turn, under the communicator's lock. */
typedef enum {
    OST_BYPASS_NONE,
    OST_BYPASS_WANTED,   /* the caller could carry the call */
    OST_BYPASS_OFFERED,  /* it has gone to the store, with a vote for the bypass */
    OST_BYPASS_AGREED,   /* all voted so: the caller is to connect, and set WANTED or else NONE */
    OST_BYPASS_GRANTED,  /* the caller is to carry it, and then to set DONE, or else NONE */
    OST_BYPASS_RECALLED, /* the caller is to stop, and to set NONE */
    OST_BYPASS_DONE,
} ost_bypass;

/* A node of a device's graph that is being captured. */
typedef struct {
    uint64_t capture;
    void *node; /* NULL for none */
} ost_graph_node;

typedef struct ost_request {
    /* Set by the caller after ost_request_init. */
    ost_op op;
    ost_comm *comm;
    const ost_backend *backend;
    const char *group_name;
    int64_t timeout;   /* nanoseconds without any progress */
    void *stream;      /* on a device: the stream that the tensors are ready on */
    bool overlaps;     /* the call returns a task; on a device, it runs beside that stream */
    char *scratch;     /* on a device: NULL, or the backend's `scratch_bytes`, ready on `stream` */
    bool compare_only; /* check that the members agree on `op`, but move nothing */
    bool is_fake;      /* a tensor has no memory, so on shared memory no member moves large data */
    ost_ordering ordering;
    ost_bypass bypass;
    uint64_t strategy; /* that made its group, or 0; see fingerprint.h */
    ost_site site;     /* in the lines of its job's record */
    /* Optional, for ost_run: gives `site`. It is called on the caller's thread before any wait,
     * with the communicator's lock held, at a moment when that delays no peer. */
    ost_site (*find_site)(const struct ost_request *request);

    _Atomic unsigned state;
    struct ost_request *next;
    ost_lane *lane;
    /* The lane that it was posted to. It differs from `lane` only as any_source.h says, and can be
     * read without the lock. */
    ost_lane *first_lane;
    ost_call call;     /* of `op`, as it was posted */
    uint64_t number;   /* counts the calls in its lane, from 1 */
    uint64_t ordinal;  /* counts the calls of its rank, from 1 */
    int64_t posted_at; /* in ticks */
    bool begun;
    bool on_fast_path;     /* its first step is sure to be followed by another at once */
    bool finished_at_once; /* it finished within a fraction of a microsecond */
    bool captured;         /* it went into a device's graph, and runs only when that is replayed */
    /* If captured: the end of its branch of the graph, if it has one, and the capturing thread. */
    ost_graph_node branch;
    pthread_t capturer;
    bool owns_scratch; /* it is from `allocate_scratch`, and no launch has taken it over */
    int64_t stalled_since;
    void *backend_data; /* the backend's */
    /* On a device; see device_comparison.h. */
    ost_digest digest;
    ost_agreement agreement;
    bool compares_on_cpu; /* after it has run, as if its digests were inconclusive */
    int64_t mismatch_suspected_at;
    bool was_awaited; /* a stream has been ordered after it */
    bool is_ordered, awaits_order;
    struct ost_request *earlier, *later; /* in the ordering queue, and under its lock */
} ost_request;

static inline void ost_request_init(ost_request *request)
{
    request->stream = request->scratch = NULL;
    request->overlaps = request->compare_only = request->is_fake = request->captured = false;
    request->ordering = OST_ORDER_NEVER;
    request->bypass = OST_BYPASS_NONE;
    request->strategy = request->site = 0;
    request->find_site = NULL;
    request->on_fast_path = request->finished_at_once = false;
    request->is_ordered = request->awaits_order = request->was_awaited = false;
    request->agreement = OST_CALLS_AGREE;
    request->compares_on_cpu = false;
    request->mismatch_suspected_at = 0;
    request->earlier = NULL;
    request->lane = request->first_lane = NULL;
    atomic_init(&request->state, OST_HELD_BY_CALLER);
}

static inline bool ost_request_is_queued(const ost_request *request)
{
    return request->state & OST_HELD_BY_QUEUE;
}

static inline bool ost_request_has_failed(const ost_request *request)
{
    return request->state & OST_REQUEST_FAILED;
}

/* The peer's lane that faces the request: that of receives for a send, and else the first. */
static inline bool ost_request_peer_lane(const ost_request *request)
{
    return request->op.kind == OST_SEND;
}

/* Drops the caller's hold. True if that was the last, so that the request can be freed now;
 * otherwise ost_requests_reclaim returns it once the others have let go. */
bool ost_request_abandon(ost_request *request);

/* Drops the queue's or the backend's hold. The request may be gone as soon as this returns. */
void ost_request_release(ost_request *request, unsigned holder);

/* The abandoned requests that nobody holds any more, chained through `next`. */
ost_request *ost_requests_reclaim(void);

#endif
