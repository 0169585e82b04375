/* A link is a communicator's connection through one backend, among all members or between one pair.
 * It has two lanes, which are queues of requests. Everything here needs the communicator's lock. */
#ifndef OST_COMM_LINK_H
#define OST_COMM_LINK_H

#include "bootstrap/probe.h"
#include "comm/comm.h"

typedef struct ost_histories ost_histories;

/* Requests that finish in the order in which they were posted. */
struct ost_lane {
    ost_link *link;
    ost_request *head, *tail;
    ost_probe probe;
    ost_stall_slot *stall; /* where its oldest request is published while it is stalled, or NULL */
    int64_t republish_at;
    int64_t suspect_at;  /* when to look next for a suspected deadlock; see stalls.c */
    _Atomic int waiters; /* threads that drive it themselves; changed without the lock */
    /* On a device; see device_comparison.h. */
    ost_digest total;       /* of all its calls */
    uint64_t last_blocking; /* the number of the last call that returned no task */
    uint64_t matched;       /* the last call that the members' histories have been compared to */
};

/* The link's rendezvous. */
typedef enum {
    OST_LINK_UNDECIDED, /* their hosts are not known yet */
    OST_LINK_SHM,       /* see shm_rendezvous.h */
    OST_LINK_OOB,       /* see store_rendezvous.h */
    /* None: the members have only the job's unique id. Nothing tells whether one of them has
     * arrived, failed or left, and none is ever blamed. */
    OST_LINK_NO_RENDEZVOUS,
    OST_LINK_ANY_SOURCE, /* it never connects, and lists all members; see any_source.h */
} ost_link_kind;

/* It lives as long as its communicator, though its transport ends at a close or a failure. */
struct ost_link {
    ost_link *next;
    ost_comm *comm;
    const ost_backend *backend; /* for CPU memory, a guess until `kind` is decided */
    bool pairwise;
    int32_t size, position; /* of `members`, and of this rank among them */
    ost_link_kind kind;
    bool ready; /* a request has finished on it, so its transport is connected */
    /* The timeout of the last request that went into a graph, or 0. Replays bypass the lanes. */
    int64_t replay_timeout;
    int64_t peer_lost_at; /* when a member was first seen to have left a link that has graphs */
    uint64_t tag;         /* equal on its members, and on no other link that a rank has open */
    ost_record *record;   /* the job's */
    ost_link_slot *slot;  /* in the rank's record; NULL once it is closed */
    uint32_t serial;      /* of that slot */
    ost_shm_rendezvous shm_rendezvous;
    ost_store_rendezvous store_rendezvous;
    ost_progress_counters counters;
    ost_histories
        *histories;   /* NULL unless calls on a device are compared, and once it is closed */
    pthread_t caller; /* with histories: the thread that made the last call */
    ost_transport *transport; /* NULL until all members have come, and once it is closed */
    ost_lane lanes[2];        /* collectives or sends; receives */
    bool has_announced_send;  /* see connect.c */
    /* For OST_LINK_ANY_SOURCE. */
    int32_t next_source; /* the member to look at first */
    int64_t queried_at;  /* when the members on other hosts were last asked what they wait for */
    bool *has_left;      /* by member: it is known that it can send no more */
    ost_member members[];
};

static inline bool ost_link_uses_oob(const ost_link *link)
{
    return link->kind == OST_LINK_UNDECIDED || link->kind == OST_LINK_OOB;
}

/* The link that `request` belongs on, which is made, though not connected, if there is none. */
OST_CHECKED ost_status ost_link_find(const ost_request *request, ost_link **found,
                                     ost_error *error);

/* The same for the link between this rank and the communicator's member `peer`. */
OST_CHECKED ost_status ost_link_find_pair(const ost_request *request, int32_t peer,
                                          ost_link **found, ost_error *error);

/* Whether all members are connected on their devices. This one takes the lock itself. */
bool ost_comm_has_device_link(ost_comm *comm);

/* Whether the blocked `request` is known to be waiting for the link's member `member`. */
bool ost_link_awaits(const ost_link *link, const ost_request *request, int32_t member);

/* Adds all those members to the culprits of `cause`. */
void ost_link_blame_awaited(const ost_link *link, const ost_request *request, ost_error *cause);

/* Some pending request, or NULL. One whose members' calls are known to differ comes first. */
const ost_request *ost_links_find_request(const ost_comm *comm);

#endif
