#include "pipeline/schedule.h"

const char *ost_pipeline_kind_name(ost_pipeline_kind kind)
{
    return kind == OST_PIPELINE_GPIPE ? "gpipe" : "1f1b";
}

const char *ost_direction_name(ost_direction direction)
{
    return direction == OST_BACKWARD ? "backward" : "forward";
}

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

/* The pass in slot k, on the stage that is n stages along its direction, is in the tick
 * k * per_slot + n * per_stage, and `backward` later if it goes backward. */
typedef struct {
    int64_t per_slot, per_stage, backward;
} tick_strides;

static tick_strides strides_of(const ost_pipeline *pipeline)
{
    const int64_t stages = pipeline->stages;
    if (pipeline->kind == OST_PIPELINE_GPIPE)
        return (tick_strides){1, 1, slot_count(pipeline) + stages - 1};
    /* Neighbours go opposite ways in each tick, and trade an activation for a gradient. */
    if (pipeline->chunks == 1)
        return (tick_strides){2, 1, stages};
    /* All stages go the same way in each tick, and a transfer has the next tick to arrive in. */
    return (tick_strides){2, 2, 2 * stages * pipeline->chunks - 1};
}

static bool find_pass(const ost_pipeline *pipeline, ost_direction direction, int32_t stage,
                      int64_t tick, ost_pass *pass)
{
    const tick_strides strides = strides_of(pipeline);
    const bool is_forward = direction == OST_FORWARD;
    const int32_t along = is_forward ? stage : pipeline->stages - 1 - stage;
    tick -= along * strides.per_stage + (is_forward ? 0 : strides.backward);
    if (tick < 0 || tick % strides.per_slot)
        return false;
    const int64_t slot = tick / strides.per_slot, size = group_size(pipeline);
    const int64_t micro_batch = slot / size / pipeline->chunks * size + slot % size;
    if (micro_batch >= pipeline->micro_batches)
        return false;
    const int32_t lap = (int32_t)(slot / size % pipeline->chunks);
    *pass = (ost_pass){.direction = direction,
                       .micro_batch = (int32_t)micro_batch,
                       .chunk = is_forward ? lap : pipeline->chunks - 1 - lap,
                       .has_input = lap > 0 || along > 0,
                       .has_output = lap < pipeline->chunks - 1 || along < pipeline->stages - 1};
    return true;
}

int64_t ost_pipeline_tick_count(const ost_pipeline *pipeline, int directions)
{
    const tick_strides strides = strides_of(pipeline);
    return (slot_count(pipeline) - 1) * strides.per_slot +
           (pipeline->stages - 1) * strides.per_stage +
           (directions > OST_BACKWARD ? strides.backward : 0) + 1;
}

ost_tick ost_pipeline_tick(const ost_pipeline *pipeline, int directions, int32_t stage,
                           int64_t number)
{
    const int32_t last = pipeline->stages - 1;
    const int32_t senders[] = {[OST_FORWARD] = stage > 0 ? stage - 1 : last,
                               [OST_BACKWARD] = stage < last ? stage + 1 : 0};
    ost_tick tick = {0};
    for (int direction = 0; direction < least(directions, OST_DIRECTION_COUNT); direction++) {
        if (find_pass(pipeline, direction, stage, number, &tick.pass)) {
            tick.has_pass = true;
            tick.sends[direction] = tick.pass.has_output;
        }
        ost_pass sent;
        tick.receives[direction] =
            find_pass(pipeline, direction, senders[direction], number, &sent) && sent.has_output;
    }
    return tick;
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

double ost_pipeline_idle(const ost_pipeline *pipeline)
{
    const int64_t size = group_size(pipeline);
    /* A short group leaves a gap before each further chunk. */
    const int64_t missing = (size - pipeline->micro_batches % size) % size;
    return (double)(pipeline->stages - 1 + missing * (pipeline->chunks - 1)) / pipeline->chunks;
}
