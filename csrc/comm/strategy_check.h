/* Finds members that built different strategies, by comparing the fingerprints in their records.
 *
 * A rank may build several strategies, and at different times. So two ranks conflict only if each
 * has a strategy that the other lacks. Both functions need the communicator's lock. */
#ifndef OST_COMM_STRATEGY_CHECK_H
#define OST_COMM_STRATEGY_CHECK_H

#include "comm/link.h"

/* Fails with OST_ERR_MISMATCH if a member on this host built another strategy in place of the
 * request's. */
OST_CHECKED ost_status ost_strategies_compare(const ost_link *link, const ost_request *request,
                                              ost_error *error);

/* Appends a hint to `error` if one of its culprits may have built another strategy. */
void ost_strategies_hint(const ost_link *link, const ost_request *request, ost_error *error);

#endif
