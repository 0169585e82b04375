/* Turns a blocked request into an error when an awaited member is lost or the request times out.
 * peers.h notices node-local deaths; the OOB channel and the status probe cover other hosts.
 * Everything here needs the communicator's lock. */
#ifndef OST_COMM_LIVENESS_H
#define OST_COMM_LIVENESS_H

#include "comm/link.h"

/* No request of this process waits longer, whatever its own timeout. A signal handler may set it.
 */
extern _Atomic int64_t ost_longest_timeout;

/* Fails if an awaited member is gone or cannot be reached, or if the request is overdue. */
OST_CHECKED ost_status ost_liveness_inspect(ost_link *link, const ost_request *request, int64_t now,
                                            ost_error *cause);

/* Whether `due_at` has passed and it is known, as far as it can be, whom `request` waits for. */
bool ost_liveness_is_overdue(const ost_request *request, int64_t due_at, int64_t now);

/* Describes the timeout of the blocked `request`, and blames the ranks at its root. */
void ost_liveness_describe_timeout(const ost_link *link, const ost_request *request, int64_t waited,
                                   ost_error *cause);

/* For a link with graphs: fails if a member on this host has died, or left a timeout ago. */
OST_CHECKED ost_status ost_liveness_check_graphs(ost_link *link, int64_t now, ost_error *cause);

#endif
