/* Compares the members' calls on a device, without making any call wait for the other members.
 *
 * Each call adds a digest and an entry of history. Node-local members keep their histories in
 * shared memory.
 *
 * From time to time the backend all-reduces the digests of collectives, and marks the request if
 * their sum is not zero. The histories then name the call; between hosts they come in the replies
 * to a status probe. For sends, the receiver compares the histories themselves; between hosts, the
 * sender sends its history over the OOB channel. Everything here needs the communicator's lock. */
#ifndef OST_COMM_DEVICE_COMPARISON_H
#define OST_COMM_DEVICE_COMPARISON_H

#include "comm/link.h"

/* The bytes that the histories need behind the backend's share of the link's area. Attach that
 * memory on the first member before the others see it, and on all members before the first call. */
size_t ost_comparison_bytes(const ost_link *link);
void ost_comparison_attach(ost_link *link, void *area);

/* For a request that has just been queued. It sets the request's digest. */
void ost_comparison_add(ost_link *link, ost_request *request);

/* For a blocked request that the backend has marked. OST_STEP_ADVANCED clears the mark. */
ost_step ost_comparison_resolve(ost_request *request, ost_error *cause);

/* Fails if the lane's calls up to `number` are known to differ, by what is at hand. */
OST_CHECKED ost_status ost_comparison_inspect(ost_lane *lane, uint64_t number, ost_error *cause);

/* The same for all calls on all links. */
OST_CHECKED ost_status ost_comparison_inspect_all(ost_comm *comm, ost_error *cause);

/* Fails if the request is stuck, or has failed, because the members' calls differ. */
OST_CHECKED ost_status ost_comparison_explain(const ost_request *request, ost_error *cause);

/* This rank's history of a lane, or NULL if it keeps none. */
ost_history *ost_comparison_history(const ost_lane *lane);

/* Equal on the members for the lanes that face each other, and for no others in the job. */
uint64_t ost_comparison_key(const ost_lane *lane);

#endif
