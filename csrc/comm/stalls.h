/* Publishes in the flight record which calls are stalled, and which threads wait for them.
 * Node-local peers build the wait-for graph from that. */
#ifndef OST_COMM_STALLS_H
#define OST_COMM_STALLS_H

#include "comm/link.h"

/* These need the communicator's lock. */

/* Call it at each poll of a lane's blocked request. Returns whether it has listed the absent
 * members anew, which it does a few times a second. `root_cause` may be NULL. */
bool ost_stall_publish(ost_lane *lane, const ost_root_cause *root_cause, int64_t now);
/* For a lane that has a `stall`, when its request moves on or ends. */
void ost_stall_clear(ost_lane *lane);
/* The OST_ERR_TIMEOUT if some rank has found the lane's request to be part of a deadlock, or the
 * OST_ERR_PEER_LOST if an absent member is regrouping instead. */
OST_CHECKED ost_status ost_stall_check(const ost_lane *lane, ost_error *cause);

/* A thread's long wait. Zeroed, it is not published yet. No lock is held for these. */
typedef struct {
    _Atomic uint32_t *shown;
    int64_t next_search;
} ost_blocked_thread;

/* Call it a few times a second, each time just after the threads have been counted. */
void ost_blocked_thread_publish(ost_blocked_thread *blocked, ost_request *const *requests,
                                size_t count);
/* For one that is `shown`. */
void ost_blocked_thread_clear(ost_blocked_thread *blocked);

#endif
