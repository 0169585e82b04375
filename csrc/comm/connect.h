/* Connecting a link: finding which hosts its members are on, running the rendezvous, and opening
 * the backend's transport. A backend's unique id, such as NCCL's, is exchanged here: the first
 * member writes it in `prepare`, and it reaches the others in shared memory or in the store
 * rendezvous. Everything here needs the communicator's lock. */
#ifndef OST_COMM_CONNECT_H
#define OST_COMM_CONNECT_H

#include "comm/link.h"

/* Does what can be done now for the link's first operation, and sets its transport at the end. */
OST_CHECKED ost_status ost_connect_advance(ost_link *link, const ost_op *op, ost_error *error);

/* The same for a pair whose peer may never come. It holds back whatever would cost memory, or
 * would commit the peer, until the peer has begun to connect. */
OST_CHECKED ost_status ost_connect_on_demand(ost_link *link, const ost_op *op, ost_error *error);

/* Tells the members that this rank has left. `cause` is NULL if that is in good order. */
void ost_disconnect(ost_link *link, const ost_error *cause);

#endif
