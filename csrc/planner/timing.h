/* How long a step takes under 1F1B, and where the time goes.
 *
 * A stage waits for its first micro-batch, works through them all, and waits for the later stages
 * where it runs out of work. It then reduces its gradients and updates its weights. The step is the
 * longest of these paths. */
#ifndef OST_PLANNER_TIMING_H
#define OST_PLANNER_TIMING_H

#include "planner/comm_cost.h"
#include "planner/compute_cost.h"
#include "planner/partition.h"

#define OST_TIME_BREAKDOWN(X) \
    X(compute) X(recompute) X(launch) X(mp) X(cp) X(ep) X(pp) X(bubble) X(dp) X(optimizer)

typedef struct {
#define OST_TIME_FIELD(name) double name;
    OST_TIME_BREAKDOWN(OST_TIME_FIELD)
} ost_time;

typedef struct {
    ost_time each; /* per micro-batch */
    ost_time once; /* per step */
} ost_module_time;

typedef struct {
    ost_module_time embedding, dense, layer, head;
    /* Their totals per micro-batch and per step, in a stage that is neither first nor last. */
    ost_linear each, once;
    double p2p;           /* a stage's sends and receives, per micro-batch */
    double round_trip;    /* of one micro-batch, forward and back through all stages */
    double forward_share; /* of a stage's time for a micro-batch */
    double first_each, first_once, last_each, last_once; /* the totals of the embedding and head */
    ost_pipeline pipeline;
    double idle; /* of equal stages, in micro-batches */
} ost_timing;

ost_timing ost_timing_of(const ost_problem *problem, const ost_config *config,
                         const ost_compute_cost *compute, const ost_comm_cost *comm);

/* The time of a stage's path. The result borrows `timing`. */
ost_stage_cost ost_timing_cost(const ost_timing *timing);
/* A lower bound on that path, whatever the other stages hold. */
ost_linear ost_timing_stage_bound(const ost_timing *timing, int32_t stage);
/* A lower bound on the step, for any partition of the layers. */
double ost_timing_lower_bound(const ost_timing *timing, const ost_model *model);
/* A lower bound that needs no communication costs: it takes communication, the embedding and the
 * head to be free. */
double ost_timing_compute_bound(const ost_problem *problem, const ost_config *config,
                                const ost_compute_cost *compute);

/* What a stage spends a step of `seconds` on. */
ost_time ost_timing_breakdown(const ost_timing *timing, const ost_stage *stage, double seconds);

#endif
