/* Makes progress on queued requests, one bounded step at a time. Whichever thread waits for a
 * request calls these, or else the progress thread. Everything here needs the communicator's
 * lock. */
#ifndef OST_COMM_DRIVE_H
#define OST_COMM_DRIVE_H

#include "comm/link.h"

/* Takes one step with the lane's oldest request, and connects first if need be. If `now` is not 0,
 * it also looks into why a blocked request is blocked. A failure ends the communicator. Returns
 * whether anything changed. */
bool ost_lane_drive(ost_lane *lane, int64_t now);

/* Replaces ost_link_append and the first steps, for a small request on an idle communicator. The
 * request stays queued if it is still blocked after `polls` polls. Returns false, having done
 * nothing, if the request does not qualify. */
bool ost_link_fast_path(ost_link *link, ost_request *request, int polls);

/* Drives every lane until it is blocked or empty. */
void ost_links_drive(ost_comm *comm);

/* Describes the timeout of a request that `awaits_order`. False if the caller should drive the
 * request and ask again. */
bool ost_describe_ordering_timeout(const ost_request *request, int64_t waited, ost_error *cause);

#endif
