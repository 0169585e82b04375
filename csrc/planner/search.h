/* The exact and the greedy search for the degrees of dp, cp, mp and pp. */
#ifndef OST_PLANNER_SEARCH_H
#define OST_PLANNER_SEARCH_H

#include "planner/tuning.h"

/* Receives the best configuration for each set of degrees that a search tries and that fits. If
 * none fits, it receives the smallest configuration, and perhaps others. `tuned` is NULL for other
 * degrees. Anything but OST_OK ends the search. */
typedef struct ost_listener {
    ost_status (*on_result)(struct ost_listener *self, ost_tuned *tuned, ost_error *error);
} ost_listener;

/* If no configuration is possible, both return OST_ERR_STRATEGY with the constraint that fails. */

/* Tries all degrees. */
OST_CHECKED ost_status ost_search_exactly(ost_tuner *tuner, ost_listener *listener,
                                          ost_error *error);
/* Passes one prime factor at a time to another axis, always the one that gains most, until none
 * gains. It starts once from the largest possible dp, and once from the smallest. */
OST_CHECKED ost_status ost_search_greedily(ost_tuner *tuner, ost_listener *listener,
                                           ost_error *error);

#endif
