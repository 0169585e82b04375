/* Failing a communicator: finding out why a request is stuck, wording the error, and telling the
 * peers. Everything here needs the communicator's lock. */
#ifndef OST_COMM_FAILURE_H
#define OST_COMM_FAILURE_H

#include "comm/link.h"

/* Looks for a reason to give up on the blocked `request`: a failure that a peer has posted, an
 * awaited member that is gone, or its timeout. */
OST_CHECKED ost_status ost_failure_inspect(ost_link *link, ost_request *request, int64_t now,
                                           ost_error *cause);

/* Fails the communicator for good, unless it has failed already, and tells the peers `cause`.
 * `request` is the call to name in the message, or NULL. */
void ost_failure_declare(ost_comm *comm, const ost_request *request, const ost_error *cause);

/* Only reports `cause` to the peers, by message. This function needs no lock. */
void ost_failure_announce(const ost_comm *comm, const ost_error *cause);

/* Copies a failed communicator's error, for the program to raise. This function needs no lock. */
ost_status ost_failure_get(const ost_comm *comm, ost_error *error);

/* False if ost_failure_check_remote is sure to find nothing. */
bool ost_failure_has_remote_report(const ost_link *link);
/* Declares the failure that a peer has posted in this link's control block or has reported by
 * message, if there is one. */
bool ost_failure_check_remote(ost_link *link, const ost_request *request);
/* The same, looking on all links, and on `link` first. `link` and `request` may be NULL. */
bool ost_failure_check_remote_any(ost_comm *comm, const ost_link *link, const ost_request *request);

/* For an idle link with graphs. Nobody can tell whether one is being replayed, so this fails the
 * communicator once a replay could only hang or go wrong. */
void ost_failure_guard_replays(ost_link *link, int64_t now);

/* Puts in front of a message which group and rank it is about. `call` may be empty. */
void ost_error_prefix_group(const ost_comm *comm, const char *group_name, const char *call,
                            ost_error *error);

#endif
