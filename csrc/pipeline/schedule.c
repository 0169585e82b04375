/* The order of a stage's passes, and what follows from it. */
#include "pipeline/schedule.h"

static int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

/* How many micro-batches go through one chunk before the first of them enters the next. */
static int64_t group_size(const ost_pipeline *pipeline)
{
    const bool is_gpipe = pipeline->kind == OST_PIPELINE_GPIPE;
    return is_gpipe && pipeline->micro_batches > pipeline->stages ? pipeline->micro_batches
                                                                  : pipeline->stages;
}

/* A slot is a place in the order of the forward passes, or of the backward passes, with the last
 * group filled up. This many of the first `slots` have a pass. */
static int64_t passes_in(const ost_pipeline *pipeline, int64_t slots)
{
    const int64_t size = group_size(pipeline), rest = pipeline->micro_batches % size;
    const int64_t full = (pipeline->micro_batches - rest) * pipeline->chunks;
    if (slots <= full)
        return slots;
    const int64_t beyond = least(slots - full, size * pipeline->chunks);
    return full + beyond / size * rest + least(beyond % size, rest);
}

static int64_t slot_count(const ost_pipeline *pipeline)
{
    const int64_t size = group_size(pipeline);
    return (pipeline->micro_batches + size - 1) / size * size * pipeline->chunks;
}

static int64_t warmup_slots(const ost_pipeline *pipeline, int32_t stage)
{
    const int64_t later = pipeline->stages - 1 - stage, chunks = pipeline->chunks;
    if (pipeline->kind == OST_PIPELINE_GPIPE)
        return slot_count(pipeline);
    return chunks == 1 ? later : 2 * later + (chunks - 1) * pipeline->stages;
}

int64_t ost_pipeline_warmup(const ost_pipeline *pipeline, int32_t stage)
{
    return passes_in(pipeline, warmup_slots(pipeline, stage));
}

int64_t ost_pipeline_held(const ost_pipeline *pipeline, int32_t stage)
{
    return passes_in(pipeline, warmup_slots(pipeline, stage) + 1);
}

double ost_pipeline_idle(const ost_pipeline *pipeline, double forward_share)
{
    const int64_t size = group_size(pipeline);
    const int64_t missing = (size - pipeline->micro_batches % size) % size;
    /* A short group leaves a gap before each further chunk. If an earlier group is still going
     * backward, its passes fill the gaps of the shorter direction. */
    const double longer = forward_share > 0.5 ? forward_share : 1 - forward_share;
    const double gaps = (double)(missing * (pipeline->chunks - 1));
    return (pipeline->stages - 1 + gaps * (pipeline->micro_batches > size ? longer : 1)) /
           pipeline->chunks;
}
