/* A link's way to its transport: finding where the members are, and bringing them together.
 * Everything here needs the communicator's lock. */
#ifndef OST_COMM_CONNECT_H
#define OST_COMM_CONNECT_H

#include "comm/link.h"

/* Does what can be done now for the link's first operation, and sets its transport at the end. */
OST_CHECKED ost_status ost_connect_advance(ost_link *link, const ost_op *op, ost_error *error);

/* Tells the members that this rank has left. `cause` is NULL if that is in good order. */
void ost_disconnect(ost_link *link, const ost_error *cause);

#endif
