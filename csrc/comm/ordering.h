/* Cross-group ordering, for collectives of different groups that must not run at the same time.
 *
 * Such requests are queued in the order of their calls, until they finish or fail. A job has one
 * queue for CPU tensors and one for devices. A request that is not at the front may connect, but
 * then waits: on the CPU it is not started (drive.c), and on a device its stream waits for the
 * previous request (launch.c). Unless a function says otherwise, it needs the lock of the request's
 * communicator. */
#ifndef OST_COMM_ORDERING_H
#define OST_COMM_ORDERING_H

#include "comm/link.h"

/* For a request that has just entered its lane. It joins the queue if its `ordering` says so. */
void ost_ordering_enqueue(ost_request *request);
/* For a request that `is_ordered`. If it `has_ended`, this also drops its lane's hold, in the same
 * step: a later request must not finish while this one still reads as pending. */
void ost_ordering_dequeue(ost_request *request, bool has_ended);

/* The lane of the request at the front, with a reference to its communicator; NULL if `request`
 * need not wait. */
ost_lane *ost_ordering_find_front(const ost_request *request);

/* Members on other hosts must blame this rank for a call that it has made but not started. */
void ost_ordering_publish_waiting(const ost_request *request, bool is_waiting);

/* No lock is held. Returns the previous request in the queue, whose communicator is then locked and
 * retained; or NULL. */
const ost_request *ost_ordering_lock_earlier(const ost_request *request);

#endif
