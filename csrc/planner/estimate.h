/* The step time and peak memory of one configuration. */
#ifndef OST_PLANNER_ESTIMATE_H
#define OST_PLANNER_ESTIMATE_H

#include "planner/memory.h"
#include "planner/timing.h"

typedef struct {
    double step_seconds, memory_bytes, utilisation;
    bool fits;
    ost_comm_cost comm;
    ost_time time;     /* of the slowest stage */
    ost_memory memory; /* of the fullest stage */
} ost_estimate;

/* Checks the configuration and the partition first. Of the partition it reads only `stages` and
 * `layers`, and fills in the rest. One with no stages is made even. */
OST_CHECKED ost_status ost_estimate_of(const ost_problem *problem, const ost_config *config,
                                       ost_partition *partition, ost_estimate *estimate,
                                       ost_error *error);

#endif
