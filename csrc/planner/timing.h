/* How long a step takes under 1F1B, and where the time goes.
 *
 * A stage waits for its first micro-batch, works through them all, and waits for the later stages
 * where it runs out of work. It then reduces its gradients and updates its weights. The step is the
 * longest of these paths. */
#ifndef OST_PLANNER_TIMING_H
#define OST_PLANNER_TIMING_H

#include "planner/cuts.h"
#include "planner/wires.h"
#include "planner/work.h"

#define OST_TIME_USES(X) X(compute) X(recompute) X(launch) X(mp) X(pp) X(bubble) X(dp) X(optimizer)

typedef struct {
#define OST_TIME_FIELD(name) double name;
    OST_TIME_USES(OST_TIME_FIELD)
} ost_time;

typedef struct {
    ost_time each; /* per micro-batch */
    ost_time once; /* per step */
} ost_part_time;

typedef struct {
    ost_part_time embedding, layer, head;
    /* The sums of those: per micro-batch and per step, in a stage at neither end. */
    ost_order_queue each, once;
    double transfers;     /* of any stage, per micro-batch */
    double way_through;   /* one micro-batch's, all stages forward and back */
    double forward_share; /* of a stage's time for a micro-batch */
    int32_t micro_batches, stages, chunks;
} ost_timing;

ost_timing ost_timing_of(const ost_problem *problem, const ost_choice *choice, const ost_work *work,
                         const ost_wires *wires);

/* A stage's path. It borrows `timing`. */
ost_stage_cost ost_timing_cost(const ost_timing *timing);
/* That path is no shorter than this, whatever the other stages hold. */
ost_order_queue ost_timing_stage_floor(const ost_timing *timing, int32_t stage);
/* No cut of the layers gives a shorter step. */
double ost_timing_floor(const ost_timing *timing, int32_t layers);
/* The same before any wires are known, as if communication and the model's ends were free. */
double ost_timing_floor_of_work(const ost_problem *problem, const ost_choice *choice,
                                const ost_work *work);

/* What a stage spends a step of `seconds` on. */
ost_time ost_timing_uses(const ost_timing *timing, int32_t stage, int32_t layers, double seconds);

#endif
