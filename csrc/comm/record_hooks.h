/* Enters links, calls and failures in the flight record and in their communicator's totals.
 * Everything here needs the communicator's lock. */
#ifndef OST_COMM_RECORD_HOOKS_H
#define OST_COMM_RECORD_HOOKS_H

#include "comm/link.h"

/* `request` is the link's first. */
void ost_record_link_opened(ost_link *link, const ost_request *request);
/* Harmless if it has been closed before. */
void ost_record_link_closed(ost_link *link);

/* For a request that has just been given its lane and number. */
void ost_record_call_posted(const ost_link *link, ost_request *request);
/* For one that has finished or failed. */
void ost_record_call_ended(const ost_link *link, const ost_request *request);

/* For a communicator whose `failure` has just been set. `request` may be NULL. */
void ost_record_comm_failed(ost_comm *comm, const ost_request *request);
/* Needs no lock. That failure is being raised to the program, maybe many calls later. */
void ost_record_failure_raised(const ost_comm *comm);

/* How a wait chain names the group: by the request's label, or else by its members. */
void ost_name_group(const ost_comm *comm, const ost_request *request, char name[OST_LABEL_BYTES]);

#endif
