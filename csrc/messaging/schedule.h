/* Runs requests on a message-passing library. The backends for MPI and Gloo are built on it.
 *
 * - schedule.c takes each request through its phases: digest, comparison, data.
 * - comparison.c compares the members' calls.
 * - algorithms.c chooses an operation's algorithm, and holds those that reduce nothing. It derives
 *   sends and receives from the collective's row in op/op.c, so a new collective needs code here
 *   only if that row cannot describe it.
 * - reductions.c and hierarchical.c hold the algorithms that reduce.
 * - inflight.h is all that they know of the library. */
#ifndef OST_MESSAGING_SCHEDULE_H
#define OST_MESSAGING_SCHEDULE_H

#include "messaging/hierarchical.h"

/* The state of a lane's oldest request. */
typedef struct {
    ost_msg_inflight *inflight;
    ost_request *request; /* NULL between requests */
    enum { OST_MSG_SUMMING_DIGESTS, OST_MSG_COMPARING, OST_MSG_WORKING } phase;
    ost_msg_cursor cursor;
} ost_msg_lane;

/* One for each transport. Set each lane's `inflight`, and zero the rest. The backend initialises
 * and frees the hierarchy, and may hand `digest` to its library. */
typedef struct {
    ost_msg_lane lanes[2];
    ost_msg_hierarchy hierarchy;
    bool uses_hierarchy; /* all members must agree on this */
    ost_digest digest;
    ost_op digest_op;
    uint64_t uncompared; /* the sum of the digests of the calls that were not compared */
} ost_msg_schedule;

/* A backend's `advance`, for any request but OST_CONNECT. */
ost_step ost_msg_advance(ost_msg_schedule *schedule, ost_request *request, ost_error *error);

#endif
