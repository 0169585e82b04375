/* A communicator: the state that all handles on one group share. */
#ifndef OST_COMM_COMM_H
#define OST_COMM_COMM_H

#include <sched.h>

#include "comm/job.h"
#include "layout/ranks.h"

typedef struct ost_link ost_link;

enum { OST_OPTIONS_BYTES = 256 };

typedef enum { OST_LOCALITY_UNKNOWN, OST_NODE_LOCAL, OST_INTER_NODE } ost_locality;

/* The links for CPU memory, or those for device memory. */
typedef struct {
    ost_link *whole;
    ost_link **pairs;     /* by position; allocated at the first send or receive */
    ost_link *any_source; /* made at the first receive from any source */
} ost_routes;

/* Of the calls that have finished. Times are in ticks. */
typedef struct {
    uint64_t calls, bytes;
    int64_t time;        /* from their posting to their end */
    int64_t *waited_for; /* by position: how much later that member posted; NULL while all are 0 */
} ost_totals;

struct ost_comm {
    /* Constant. */
    ost_job *job;
    uint64_t id;
    ost_ranks members;
    int32_t position; /* of this rank, or -1 */
    ost_peers *peers; /* NULL if this rank has no other member to hear from */
    uint64_t epoch;   /* counts the group's communicators, from 1; see epochs.h */

    _Atomic ost_locality locality; /* of the members; set once, by route.c */
    _Atomic int32_t sender;   /* the rank that does the sending on a pipeline's link; else -1 */
    _Atomic bool is_attended; /* each member has a thread that makes no call but this group's */
    bool wants_one_host; /* for the Python layer: it has yet to warn if the members span hosts */
    /* For the Python layer too: its thread that is in a blocking collective, on the CPU and on a
     * device. */
    const void *blocked_threads[2];
    /* And for its barriers and objects; see python/collectives/control_link.h. */
    bool is_control;     /* it is a control link's, whose calls are not compared */
    bool borrows_device; /* they may bypass the store though it has no device link itself */
    bool has_left_store; /* they go through another backend now */
    uint64_t control_id; /* of the control link's communicator, once they have asked for it */

    /* Under the job's lock. */
    ost_comm *next_in_bucket;
    _Atomic size_t references;

    /* Written under `lock`. */
    pthread_mutex_t lock;
    _Atomic int contenders;
    _Atomic bool failed; /* `failure` is constant from then on */
    _Atomic bool closed;
    _Atomic size_t pending;
    _Atomic int32_t device; /* OST_ANY_DEVICE until a device is used */
    bool connected;         /* it then holds a reference to itself: only close() may end it */
    bool is_registered;     /* by the progress thread */
    uint64_t reports_seen;  /* ost_peers_count_reports, when none was about this one */
    ost_comm *next_registered;
    ost_link *links;
    ost_routes cpu_routes, device_routes;
    bool has_options;
    _Alignas(8) char options[OST_OPTIONS_BYTES];
    ost_totals totals;
    ost_error failure;
    size_t cause_at; /* where the cause begins in its message, after the call and the group */
    ost_failure_site failure_site;
};

/* A group's id: 63 bits, equal on every rank, and 0 for the world on the default channel. */
uint64_t ost_comm_id(const ost_job *job, const ost_ranks *members, const char *channel,
                     size_t channel_length);

/* The job's table of communicators, for lifecycle.c. */

/* A reference to the communicator with that id, whether or not it works. */
OST_CHECKED ost_status ost_comm_find_or_make(ost_job *job, uint64_t id, const ost_ranks *members,
                                             ost_comm **found, ost_error *error);
/* Takes it out of the table, so that the next look-up of its id makes a new one. */
void ost_comm_unregister(ost_comm *comm);
/* A reference to the first communicator in that bucket, or NULL. */
ost_comm *ost_comms_retain_first(ost_job *job, size_t bucket);

void ost_comm_retain(ost_comm *comm);
void ost_comm_release(ost_comm *comm);

/* Gives the device backend's options. False if the communicator already has or uses others. */
bool ost_comm_configure(ost_comm *comm, const char options[OST_OPTIONS_BYTES]);

/* Calls `visit` for each of the job's communicators, with its lock held. False if memory is short.
 */
bool ost_comms_visit(ost_job *job, void (*visit)(ost_comm *comm, void *context), void *context);
size_t ost_comms_count_pending(ost_job *job);
/* A thread that polls gives way to one that is blocked, which a bare mutex would starve. */
static inline void ost_comm_lock(ost_comm *comm)
{
    if (comm->contenders == 0 && pthread_mutex_trylock(&comm->lock) == 0)
        return;
    while (comm->contenders > 0)
        sched_yield();
    comm->contenders++;
    pthread_mutex_lock(&comm->lock);
    comm->contenders--;
}

static inline void ost_comm_unlock(ost_comm *comm)
{
    pthread_mutex_unlock(&comm->lock);
}

#endif
