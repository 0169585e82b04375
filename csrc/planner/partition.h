/* Partitions a model's layers among the stages of a pipeline. Each stage gets at least one. */
#ifndef OST_PLANNER_PARTITION_H
#define OST_PLANNER_PARTITION_H

#include "planner/problem.h"

/* Seconds or bytes as a linear function of a stage's number of layers. */
typedef struct {
    double base, per_layer;
} ost_linear;

static inline double ost_linear_at(ost_linear line, int32_t layers)
{
    return line.base + layers * line.per_layer;
}

/* The most layers, up to `most`, at which the function does not exceed `limit`. */
int32_t ost_linear_max_layers(ost_linear line, double limit, int32_t most);

typedef struct {
    int32_t stages;
    int32_t layers[OST_PLAN_MAX_LAYERS];
} ost_partition;

/* What a stage costs with `layers` of its own, and `before` in earlier stages. A partition costs
 * what its costliest stage does. */
typedef struct {
    double (*of)(const void *context, int32_t stage, int32_t before, int32_t layers);
    const void *context;
} ost_stage_cost;

/* `lines` has one function for each stage. */
ost_stage_cost ost_stage_cost_by_lines(const ost_linear *lines);

/* Layers left over go to the stages before the last, which has the head to compute. */
void ost_partition_evenly(ost_partition *partition, int32_t layers, int32_t stages);

/* Unless `worst` is NULL, it receives the first of the costliest stages. */
double ost_partition_cost(const ost_partition *partition, ost_stage_cost cost, int32_t *worst);

/* Fill in all but the table, of which a search touches only what it needs. */
typedef struct {
    int32_t layers, stages;
    int32_t most[OST_PLAN_MAX_LAYERS]; /* layers that each stage may have */
    int16_t table[OST_PLAN_MAX_LAYERS][OST_PLAN_MAX_LAYERS + 1];
} ost_partitioner;

/* Whether the stages can hold all the layers. */
bool ost_partitioner_has_room(const ost_partitioner *partitioner);
/* Finds the cheapest partition, and returns its cost. If none is below `bound`, it returns
 * `bound`. */
double ost_partitioner_find(ost_partitioner *partitioner, ost_stage_cost cost, double bound,
                            ost_partition *partition);

#endif
