/* Receives from any source, on CPU memory.
 *
 * Such a receive waits on a link of its own, which has no transport. Once a member's send has
 * arrived, the receive moves to that pair's link, and is an ordinary receive from then on: only
 * there does it get a number and enter the flight record. Later receives that name their peer wait
 * behind it, so messages match receives in the order of posting. */
#ifndef OST_COMM_ANY_SOURCE_H
#define OST_COMM_ANY_SOURCE_H

#include "comm/link.h"

/* Moves the oldest receive of an OST_LINK_ANY_SOURCE link to its pair, if that is known. It never
 * returns OST_STEP_FINISHED. Needs the communicator's lock. */
ost_step ost_any_source_advance(ost_link *link, ost_error *error);

#endif
