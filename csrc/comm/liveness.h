/* Finding the members that a blocked request waits for in vain, and wording that. Everything here
 * needs the communicator's lock. */
#ifndef OST_COMM_LIVENESS_H
#define OST_COMM_LIVENESS_H

#include "comm/link.h"

/* Fails if an awaited member is gone or cannot be reached, or if the request is overdue. */
OST_CHECKED ost_status ost_liveness_inspect(ost_link *link, const ost_request *request, int64_t now,
                                            ost_error *cause);

/* Whether `due_at` has passed and it is known, as far as it can be, whom `request` waits for. */
bool ost_liveness_is_overdue(const ost_request *request, int64_t due_at, int64_t now);

/* Words the timeout of the blocked `request`, blaming the ranks at the root of it. */
void ost_liveness_describe_timeout(const ost_link *link, const ost_request *request, int64_t waited,
                                   ost_error *cause);

/* For a link with graphs: fails if a member on this host has died, or left a timeout ago. */
OST_CHECKED ost_status ost_liveness_check_graphs(ost_link *link, int64_t now, ost_error *cause);

#endif
