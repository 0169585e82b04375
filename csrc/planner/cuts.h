/* Sharing out layers among the stages of a pipeline. Each stage gets at least one. */
#ifndef OST_PLANNER_CUTS_H
#define OST_PLANNER_CUTS_H

#include "planner/problem.h"

/* Seconds or bytes that grow with a stage's layers. */
typedef struct {
    double base, per_layer;
} ost_order_queue;

static inline double ost_line_at(ost_order_queue line, int32_t layers)
{
    return line.base + layers * line.per_layer;
}

/* The most layers, up to `most`, at which the line does not pass `limit`. */
int32_t ost_line_most_layers(ost_order_queue line, double limit, int32_t most);

typedef struct {
    int32_t stages;
    int32_t layers[OST_PLAN_MAX_LAYERS];
} ost_cut;

/* What a stage costs with `layers` of its own, and `before` in earlier stages. A cut costs what its
 * costliest stage does. */
typedef struct {
    double (*of)(const void *context, int32_t stage, int32_t before, int32_t layers);
    const void *context;
} ost_stage_cost;

/* `lines` has one for each stage. */
ost_stage_cost ost_stage_cost_by_lines(const ost_order_queue *lines);

/* Layers left over go to the stages before the last, which has the head to compute. */
void ost_cut_evenly(ost_cut *cut, int32_t layers, int32_t stages);

/* Unless `worst` is NULL, it receives the first of the costliest stages. */
double ost_cut_cost(const ost_cut *cut, ost_stage_cost cost, int32_t *worst);

/* Fill in all but the table, of which a search touches only what it needs. */
typedef struct {
    int32_t layers, stages;
    int32_t most[OST_PLAN_MAX_LAYERS]; /* layers that each stage may have */
    int16_t table[OST_PLAN_MAX_LAYERS][OST_PLAN_MAX_LAYERS + 1];
} ost_cutter;

/* Whether the stages can hold all the layers. */
bool ost_cutter_has_room(const ost_cutter *cutter);
/* Finds the cheapest cut, and returns its cost. If none is below `bound`, it returns that. */
double ost_cutter_find(ost_cutter *cutter, ost_stage_cost cost, double bound, ost_cut *cut);

#endif
