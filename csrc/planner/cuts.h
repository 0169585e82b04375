/* For one configuration, finds the partition of the layers that is fastest and fits, or that is
 * smallest.
 *
 * Stages of one chunk may hold any layers. Interleaved stages run in step, so their chunks must be
 * nearly equal: either the stages are even and `interleave` divides the fullest, or all chunks are
 * equal but for a shorter first and last one. */
#ifndef OST_PLANNER_CUTS_H
#define OST_PLANNER_CUTS_H

#include "planner/memory.h"
#include "planner/timing.h"

typedef struct {
    ost_config config;
    ost_partition partition;
    bool fits;
    double cost; /* seconds if it fits, and else bytes */
} ost_tuned;

typedef struct {
    const ost_problem *problem;
    const ost_config *config;
    ost_tuned *best; /* replaced only by something strictly better */
    double limit;    /* the bytes that a plan may fill */
    bool allows_uneven;
    bool has_fixed_interleave; /* then even stages are tried, whatever their chunks */
    /* Set by ost_cutter_measure. */
    ost_linear bytes[OST_PLAN_MAX_LAYERS];
    ost_partition partition;
    ost_partitioner partitioner;
} ost_cutter;

/* Whether any partition is tried with that many chunks. */
bool ost_cutter_tries(const ost_cutter *cutter, int32_t stages, int32_t chunks);

/* Call this for each configuration before the next two, unless only its order has changed. Returns
 * false only if no partition fits. */
bool ost_cutter_measure(ost_cutter *cutter, const ost_compute_cost *compute);
void ost_cutter_offer_fastest(ost_cutter *cutter, const ost_timing *timing);
/* For a configuration of which no partition fits. */
void ost_cutter_offer_smallest(ost_cutter *cutter);

#endif
