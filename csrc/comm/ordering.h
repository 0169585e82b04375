/* Collectives of different groups that may not run at the same time.
 *
 * They stand in a line, in the order of their calls, until they finish or fail. A job has one line
 * for host memory and one for devices. A request that is not at the front connects, but then waits:
 * on the host it is not started, and on a device its stream waits for the request before it.
 * Unless a function says otherwise, it needs the lock of the request's communicator. */
#ifndef OST_COMM_ORDERING_H
#define OST_COMM_ORDERING_H

#include "comm/link.h"

/* For a request that has just been queued. It joins the line if its rule says so. */
void ost_ordering_enqueue(ost_request *request);

/* For a request that is in the line. */
void ost_ordering_dequeue(ost_request *request);

/* For the oldest request of a lane, while it `awaits_order`: drives the one at the front instead.
 * OST_STEP_FINISHED means that its turn has come. Given the time, it fails once the front has stood
 * still for this request's timeout, and blames the ranks that the front waits for. */
ost_step ost_ordering_await(ost_request *request, int64_t now, ost_error *cause);

/* Words such a timeout at once. False if the caller should drive the request and ask again. */
bool ost_ordering_describe_timeout(const ost_request *request, int64_t waited, ost_error *cause);

/* No lock is held. Makes the first of a launch's accepted requests follow the one before it on the
 * device, once that has been launched. If that cannot be done, the communicator fails. */
void ost_ordering_follow(ost_request *request, ost_waiter *waiter);

#endif
