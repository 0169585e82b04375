/* Finds the root cause of a blocked request, by probing and querying other hosts if need be.
 * Everything here needs the communicator's lock. */
#ifndef OST_COMM_REMOTE_QUERY_H
#define OST_COMM_REMOTE_QUERY_H

#include "comm/link.h"

/* Whether it is known, as far as it can be, which members the request waits for. On a link that
 * uses the OOB channel, that takes a status probe, which this starts and advances. */
bool ost_remote_query_probe(const ost_request *request, int64_t due_at, bool is_urgent,
                            int64_t now);

/* As ost_stall_publish. While some wait chain ends at this rank, it also probes the members on
 * other hosts. */
bool ost_remote_query_publish_stall(const ost_request *request, int64_t due_at, int64_t now);

/* Whether an overdue request's wait chain is still being followed on other hosts. That lasts a few
 * seconds at most. */
bool ost_remote_query_is_pending(const ost_request *request, int64_t due_at, int64_t now);

/* Asks the ranks at the ends of an overdue request's wait chains for their stacks. Returns whether
 * to wait for the answers, which it does for a second at most. */
bool ost_wait_chain_awaits_stacks(const ost_request *request, int64_t due_at, int64_t now);

/* These take an error that blames missing members, append the wait chain, and blame the ranks at
 * its end instead. */
void ost_wait_chain_explain_timeout(const ost_request *request, ost_error *error);
void ost_wait_chain_explain_loss(const ost_comm *comm, ost_error *error);

#endif
