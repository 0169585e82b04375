/* Starting requests on a device's streams. */
#ifndef OST_COMM_LAUNCH_H
#define OST_COMM_LAUNCH_H

#include "comm/submit.h"

/* Connects whatever the requests need, compares the members' calls if the job wants that done
 * first, and puts all on their streams as one unit. The progress thread watches them from there on.
 */
OST_CHECKED ost_status ost_launch(ost_request *const *requests, size_t count, ost_waiter *waiter,
                                  ost_error *error);

/* Makes `stream` wait for a launched request, without blocking the host. */
OST_CHECKED ost_status ost_order_after(ost_request *request, void *stream, ost_error *error);

/* Whether a request is over. For a launched one it asks the device. */
bool ost_test(ost_request *request);

#endif
