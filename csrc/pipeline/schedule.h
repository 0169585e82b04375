/* Pipeline schedules: the order in which each stage runs its passes and its transfers.
 *
 * Chunk c of stage s is piece c * stages + s of the model, and a pass takes one micro-batch through
 * one chunk. Interleaved 1F1B is Megatron's, which takes micro-batches in groups of `stages`. Where
 * the last group is short, the passes of its missing micro-batches are left out.
 *
 * A step is a series of ticks, which all stages number alike. In a tick, a stage runs at most one
 * pass and then posts one batch: the send of that pass's result, and the receives of what its
 * neighbours' passes of the same tick give it. So both sides of a transfer are in the same tick,
 * and no schedule can deadlock, even if a batch starts only when all of its peers have posted
 * theirs. Everything here takes constant time. */
#ifndef OST_PIPELINE_SCHEDULE_H
#define OST_PIPELINE_SCHEDULE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { OST_PIPELINE_1F1B, OST_PIPELINE_GPIPE, OST_PIPELINE_KIND_COUNT } ost_pipeline_kind;
typedef enum { OST_FORWARD, OST_BACKWARD, OST_DIRECTION_COUNT } ost_direction;

/* As users write them. */
const char *ost_pipeline_kind_name(ost_pipeline_kind kind);
const char *ost_direction_name(ost_direction direction);

/* Each count is at least 1. */
typedef struct {
    ost_pipeline_kind kind;
    int32_t stages, micro_batches, chunks;
} ost_pipeline;

typedef struct {
    ost_direction direction;
    int32_t micro_batch, chunk;
    /* False at the ends of the model. Inputs arrive in the order of their direction's passes. */
    bool has_input, has_output;
} ost_pass;

/* What one stage does in one tick. */
typedef struct {
    bool has_pass;
    ost_pass pass;
    bool sends[OST_DIRECTION_COUNT], receives[OST_DIRECTION_COUNT];
} ost_tick;

/* `directions` is 2, or 1 to leave out all that goes backward. */
int64_t ost_pipeline_tick_count(const ost_pipeline *pipeline, int directions);
ost_tick ost_pipeline_tick(const ost_pipeline *pipeline, int directions, int32_t stage,
                           int64_t number);

/* How many forward passes `stage` runs before it starts to alternate, with a forward pass first. */
int64_t ost_pipeline_warmup(const ost_pipeline *pipeline, int32_t stage);
/* The most passes whose activations `stage` holds at once. Each is of one chunk, so divide by
 * `chunks` for micro-batches through all of the stage's layers. */
int64_t ost_pipeline_held(const ost_pipeline *pipeline, int32_t stage);
/* How long each of equal stages idles in a step, if transfers take no time. The unit is a stage's
 * time for one micro-batch, forward and backward through all its chunks, so a step takes this plus
 * `micro_batches`. It is (stages - 1) / chunks unless the last group is short, and never less. */
double ost_pipeline_idle(const ost_pipeline *pipeline);

#endif
