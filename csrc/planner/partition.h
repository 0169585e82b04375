/* Partitions a model's layers among the stages of a pipeline. Each stage gets at least one. */
#ifndef OST_PLANNER_PARTITION_H
#define OST_PLANNER_PARTITION_H

#include "planner/problem.h"

/* What a stage holds, and what the earlier stages do. `dense` counts those of the layers that are
 * among the model's `dense_layers`. */
typedef struct {
    int32_t index, layers, dense, before, dense_before;
} ost_stage;

/* Seconds or bytes as a linear function of a stage's layers. */
typedef struct {
    double base, per_layer;
    double per_dense; /* more than another layer, or less */
} ost_linear;

static inline double ost_linear_at(ost_linear line, int32_t layers, int32_t dense)
{
    return line.base + layers * line.per_layer + dense * line.per_dense;
}

/* The least that it can be, if at most `dense` of the layers are dense. */
static inline double ost_linear_least(ost_linear line, int32_t layers, int32_t dense)
{
    return ost_linear_at(line, layers, line.per_dense > 0 ? 0 : dense < layers ? dense : layers);
}

/* The most layers, up to `most`, at which that does not exceed `limit`. */
int32_t ost_linear_max_layers(ost_linear line, double limit, int32_t most, int32_t dense);

typedef struct {
    int32_t stages, chunks, dense_layers;
    int32_t layers[OST_PLAN_MAX_LAYERS]; /* in all chunks of each stage */
} ost_partition;

/* The layers of each chunk, in the model's order: chunk c of stage s is at c * stages + s.
 *
 * No chunk is larger than the fullest stage needs. What the first and the last stage lack is taken
 * from the chunk with the embedding or the head, which may be left with no layer. Otherwise a
 * stage's chunks are as even as possible. There may be at most OST_PLAN_MAX_CHUNKS. */
enum { OST_PLAN_MAX_CHUNKS = OST_PLAN_MAX_LAYERS + 2 };
void ost_partition_chunks(const ost_partition *partition, int32_t *layers);

/* What a stage costs. A partition costs what its costliest stage does. */
typedef struct {
    double (*of)(const void *context, const ost_stage *stage);
    const void *context;
} ost_stage_cost;

/* `lines` has one function for each stage. */
ost_stage_cost ost_stage_cost_by_lines(const ost_linear *lines);

/* Fills in `layers`. Those left over go to the stages before the last, which has the head. */
void ost_partition_evenly(ost_partition *partition, int32_t layers);

/* Unless `worst` is NULL, it receives the first of the costliest stages. */
double ost_partition_cost(const ost_partition *partition, ost_stage_cost cost, ost_stage *worst);

/* For stages of one chunk. Fill in all but the table, of which a search touches only what it
 * needs. */
typedef struct {
    int32_t layers, stages, dense_layers;
    int32_t most[OST_PLAN_MAX_LAYERS]; /* layers that each stage may have */
    int16_t table[OST_PLAN_MAX_LAYERS][OST_PLAN_MAX_LAYERS + 1];
} ost_partitioner;

/* Whether the stages can hold all the layers. */
bool ost_partitioner_has_room(const ost_partitioner *partitioner);
/* Fills in the `layers` of the cheapest partition, and returns its cost. If none is below `bound`,
 * it returns `bound`. */
double ost_partitioner_find(ost_partitioner *partitioner, ost_stage_cost cost, double bound,
                            ost_partition *partition);

#endif
