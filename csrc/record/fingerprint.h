/* The strategies that ranks have built, kept in their records so that building sends nothing.
 *
 * Ranks may build several, and at different times. Two ranks are at odds only if each has one that
 * the other lacks. */
#ifndef OST_RECORD_FINGERPRINT_H
#define OST_RECORD_FINGERPRINT_H

#include "comm/link.h"
#include "layout/layout.h"

/* What a request carries as its `strategy`. It is never 0. */
uint64_t ost_fingerprint_hash(const ost_layout *layout);

/* One thread at a time. */
void ost_fingerprint_record(ost_record *record, int32_t rank, const ost_layout *layout,
                            uint64_t hash);

/* The OST_ERR_MISMATCH if a member on this host has put another strategy in the place of the
 * request's. Needs the communicator's lock. */
OST_CHECKED ost_status ost_strategies_compare(const ost_link *link, const ost_request *request,
                                              ost_error *error);

/* Extends an error about its culprits, if one of them may have done so. */
void ost_strategies_hint(const ost_link *link, const ost_request *request, ost_error *error);

/* Appends a rank's coordinates, "pp=1, tp=0", by the strategy that `record` declared last. False if
 * that does not tell. */
bool ost_fingerprint_describe_rank(const ost_record *record, int32_t rank, char *text,
                                   size_t capacity);

#endif
