/* Pipeline schedules: the order in which each stage runs its forward and backward passes.
 *
 * Chunk c of stage s is piece c * stages + s of the model, and a pass takes one micro-batch through
 * one chunk. Interleaved 1F1B is Megatron's, which takes micro-batches in groups of `stages`. Where
 * the last group is short, the passes of its missing micro-batches are left out. */
#ifndef OST_PIPELINE_SCHEDULE_H
#define OST_PIPELINE_SCHEDULE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { OST_PIPELINE_1F1B, OST_PIPELINE_GPIPE } ost_pipeline_kind;

/* Each count is at least 1. */
typedef struct {
    ost_pipeline_kind kind;
    int32_t stages, micro_batches, chunks;
} ost_pipeline;

/* These three take constant time. */

/* How many forward passes `stage` runs before it starts to alternate, with a forward pass first. */
int64_t ost_pipeline_warmup(const ost_pipeline *pipeline, int32_t stage);
/* The most passes whose activations `stage` holds at once. Each is of one chunk, so divide by
 * `chunks` for micro-batches through all of the stage's layers. */
int64_t ost_pipeline_held(const ost_pipeline *pipeline, int32_t stage);
/* How long each of equal stages idles in a step, if transfers take no time. The unit is a stage's
 * time for one micro-batch, forward and backward through all its chunks, so a step takes this plus
 * `micro_batches`. It is (stages - 1) / chunks unless the last group is short, and never less.
 * `forward_share` is the forward passes' share of that unit. */
double ost_pipeline_idle(const ost_pipeline *pipeline, double forward_share);

#endif
