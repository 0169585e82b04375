/* The steps of verify(), which confirms that the calls a rank has issued went right.
 *
 * The latest calls on a device have not been compared yet. The ranks that verify together exchange
 * a summary of every lane through CPU memory, so nothing is launched, and closed groups count too.
 * A mismatch fails its group and becomes an unhandled failure. */
#ifndef OST_COMM_VERIFY_H
#define OST_COMM_VERIFY_H

#include "comm/lane_summary.h"

/* This rank's excerpt of a lane for which the summaries do not settle whether the members agree. */
typedef struct {
    uint64_t key;
    ost_excerpt excerpt;
} ost_lane_excerpt;

/* No lock is held. Arrays are returned to be freed, and are NULL if memory is short. */

/* With `only_blocking`, calls that returned a task need not have been matched yet. */
ost_lane_summary *ost_verify_summarise(ost_job *job, bool only_blocking, size_t *count);

/* Takes all ranks' summaries, and sorts them. Returns whether they leave open if some lane's calls
 * agree. The ranks must then exchange ost_verify_excerpts. */
bool ost_verify_is_inconclusive(ost_lane_summary *all, size_t count);
ost_lane_excerpt *ost_verify_excerpts(ost_job *job, const ost_lane_summary *all, size_t count,
                                      size_t *excerpt_count);

/* Checks each lane of this rank whose members all take part, from all ranks' summaries and
 * excerpts. */
OST_CHECKED ost_status ost_verify_compare(ost_job *job, const ost_lane_summary *all, size_t count,
                                          const ost_lane_excerpt *excerpts, size_t excerpt_count,
                                          ost_error *error);

/* Looks for failures that have not been noticed yet. With a waiter, it goes on until the requests
 * that are pending now have ended. */
OST_CHECKED ost_status ost_verify_pending(ost_job *job, ost_waiter *waiter, ost_error *error);

#endif
