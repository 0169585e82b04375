/* Posts requests and waits for them. Any thread may call. No function holds a lock while it waits,
 * and only ost_lock_and_admit returns with one. */
#ifndef OST_COMM_SUBMIT_H
#define OST_COMM_SUBMIT_H

#include "comm/comm.h"

/* Fails if the request would be refused: its job or communicator is over, or its device is not
 * the communicator's. Nothing is sent, so several requests can be tested before any is posted. */
OST_CHECKED ost_status ost_admit(const ost_request *request, ost_error *error);

/* Queues a request and takes a first step with it, never waiting for a peer. For device memory use
 * ost_launch. ost_wait or ost_hand_to_progress must follow. */
OST_CHECKED ost_status ost_post(ost_request *request, ost_error *error);

/* Hands a posted request to the progress thread, which must have been started. */
void ost_hand_to_progress(ost_request *request);

/* Drives the requests until all have finished or one has failed. The caller then cancels any that
 * are still queued, or leaves them running. `limit` is nanoseconds or OST_FOREVER; reaching it is
 * a timeout like any other. */
OST_CHECKED ost_status ost_wait(ost_request *const *requests, size_t count, int64_t limit,
                                ost_waiter *waiter, ost_error *error);

/* Gives up on a request if it is queued. Its peers cannot go on, so this fails its communicator. */
void ost_cancel(ost_request *request, const char *why);

/* Fails the communicator and all that is pending on it, on the other members too. */
void ost_abort(ost_comm *comm);
/* The same with a cause of the caller's. The failure counts as raised, also if it is an earlier
 * one. */
void ost_abort_with(ost_comm *comm, const ost_error *cause);
/* Whether the communicator has failed, here or by a peer's report. If so, `cause` is its error
 * without the names of the call and the group, for ost_abort_with on another communicator. */
bool ost_find_cause(ost_comm *comm, ost_error *cause);

/* Posts one request and waits for it. It is not queued when this returns. */
OST_CHECKED ost_status ost_run(ost_request *request, ost_waiter *waiter, ost_error *error);

/* The communicator's failure if the request has failed. */
OST_CHECKED ost_status ost_outcome(const ost_request *request, ost_error *error);

/* Takes the lock for a caller that will queue the request: on OST_OK it is held, `link` is set and
 * the request is admitted. */
OST_CHECKED ost_status ost_lock_and_admit(const ost_request *request, ost_link **link,
                                          ost_error *error);

#endif
