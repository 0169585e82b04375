/* Taking a blocked request's missing members to the end of their trails, across hosts if need be.
 * Everything here needs the communicator's lock. */
#ifndef OST_COMM_REMOTE_QUERY_H
#define OST_COMM_REMOTE_QUERY_H

#include "comm/link.h"

/* Whether it is known, as far as it can be, which members the request waits for. If they gather by
 * letters, that takes a roll call. */
bool ost_remote_query_probe(const ost_request *request, int64_t due_at, bool is_urgent,
                            int64_t now);

/* As ost_stall_publish. While some trail ends at this rank, it also asks on other hosts. */
bool ost_remote_query_show_stall(const ost_request *request, int64_t due_at, int64_t now);

/* Whether an overdue request's trail is still being pursued on other hosts. It is so for a few
 * seconds at most. */
bool ost_remote_query_is_pending(const ost_request *request, int64_t due_at, int64_t now);

/* These take an error that blames missing members, tell the trail, and blame its ends instead. */
void ost_remote_query_explain_timeout(const ost_request *request, ost_error *error);
void ost_remote_query_explain_loss(const ost_comm *comm, ost_error *error);

#endif
