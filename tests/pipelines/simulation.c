/* Runs a schedule under the harshest reading of NCCL's rules: nothing is buffered, a stage does
 * nothing while its batch is pending, and a batch moves no data until every batch that it is linked
 * to, through any chain of transfers, is pending too. Transfers match by their order on a link, as
 * in NCCL. The numbers of the ticks play no part. */
#include <string.h>

#include "pipeline/schedule.h"

enum { MOST_STAGES = 16, MOST_PASSES = 64 * 8 };
enum { FINISHED, DEADLOCK, WRONG_INPUT, WRONG_PASSES };

typedef struct {
    int64_t time;
    int32_t held[MOST_STAGES], warmup[MOST_STAGES];
    int32_t waiting; /* the most inputs of one direction that a stage has, and has not yet used */
} outcome;

typedef struct {
    int32_t micro_batch, piece;
} message;

typedef struct {
    int64_t next_tick, time;
    bool sends[2], receives[2];
    message output, inputs[2][MOST_PASSES];
    int32_t arrived[2], taken[2], passes[2];
    uint8_t directions_done[MOST_PASSES];
} stage_state;

static ost_pipeline pipeline;
static stage_state stages[MOST_STAGES];

static int32_t neighbour(int32_t stage, int direction, bool receiver)
{
    const bool is_next = (direction == OST_FORWARD) == receiver;
    return (stage + (is_next ? 1 : pipeline.stages - 1)) % pipeline.stages;
}

static bool is_pending(const stage_state *own)
{
    return own->sends[0] || own->sends[1] || own->receives[0] || own->receives[1];
}

static int run_pass(int32_t stage, ost_pass pass, const int64_t *durations, outcome *result)
{
    stage_state *own = &stages[stage];
    const int direction = (int)pass.direction, step = direction == OST_FORWARD ? 1 : -1;
    const int32_t piece = pass.chunk * pipeline.stages + stage;
    const int32_t pieces = pipeline.stages * pipeline.chunks;
    if (pass.has_input != (piece - step >= 0 && piece - step < pieces))
        return WRONG_INPUT;
    if (pass.has_input) {
        const message input = own->inputs[direction][own->taken[direction]];
        if (own->taken[direction]++ == own->arrived[direction] ||
            input.micro_batch != pass.micro_batch || input.piece != piece - step)
            return WRONG_INPUT;
    }
    if (pass.micro_batch >= pipeline.micro_batches || pass.chunk >= pipeline.chunks ||
        own->directions_done[pass.micro_batch * pipeline.chunks + pass.chunk]++ != direction)
        return WRONG_PASSES;
    own->passes[direction]++;
    if (own->passes[OST_FORWARD] - own->passes[OST_BACKWARD] > result->held[stage])
        result->held[stage] = own->passes[OST_FORWARD] - own->passes[OST_BACKWARD];
    if (own->passes[OST_BACKWARD] == 0)
        result->warmup[stage] = own->passes[OST_FORWARD];
    own->output = (message){pass.micro_batch, piece};
    own->time += durations[direction];
    return FINISHED;
}

/* With `sends_first`, a stage posts its receives only when its send has finished. */
static bool has_posted(const stage_state *own, int direction, bool sends, bool sends_first)
{
    if (sends)
        return own->sends[direction];
    return own->receives[direction] && !(sends_first && (own->sends[0] || own->sends[1]));
}

/* Adds the stages whose batches are linked to this one's. False if a transfer has no match yet. */
static bool collect(int32_t stage, bool sends_first, bool *linked)
{
    if (linked[stage])
        return true;
    linked[stage] = true;
    for (int direction = 0; direction < 2; direction++) {
        for (int sends = 0; sends < 2; sends++) {
            const int32_t peer = neighbour(stage, direction, sends);
            if (has_posted(&stages[stage], direction, sends, sends_first) &&
                !(has_posted(&stages[peer], direction, !sends, sends_first) &&
                  collect(peer, sends_first, linked)))
                return false;
        }
    }
    return true;
}

static void transfer(const bool *linked, outcome *result)
{
    int64_t time = 0;
    for (int32_t stage = 0; stage < pipeline.stages; stage++)
        time = linked[stage] && stages[stage].time > time ? stages[stage].time : time;
    for (int32_t stage = 0; stage < pipeline.stages; stage++) {
        for (int direction = 0; linked[stage] && direction < 2; direction++) {
            stages[stage].time = time;
            if (!stages[stage].sends[direction])
                continue;
            stage_state *peer = &stages[neighbour(stage, direction, true)];
            peer->inputs[direction][peer->arrived[direction]++] = stages[stage].output;
            stages[stage].sends[direction] = peer->receives[direction] = false;
            if (peer->arrived[direction] - peer->taken[direction] > result->waiting)
                result->waiting = peer->arrived[direction] - peer->taken[direction];
        }
    }
}

int simulate(const ost_pipeline *given, int directions, const int64_t durations[2],
             bool sends_first, outcome *result)
{
    pipeline = *given;
    memset(stages, 0, (size_t)pipeline.stages * sizeof *stages);
    *result = (outcome){0};
    const int64_t ticks = ost_pipeline_tick_count(&pipeline, directions);
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (int32_t stage = 0; stage < pipeline.stages; stage++) {
            stage_state *own = &stages[stage];
            while (!is_pending(own) && own->next_tick < ticks) {
                const ost_tick tick =
                    ost_pipeline_tick(&pipeline, directions, stage, own->next_tick++);
                const int fault = tick.has_pass ? run_pass(stage, tick.pass, durations, result) : 0;
                if (fault)
                    return fault;
                memcpy(own->sends, tick.sends, sizeof own->sends);
                memcpy(own->receives, tick.receives, sizeof own->receives);
                has_moved = true;
            }
            bool linked[MOST_STAGES] = {0};
            if (is_pending(own) && collect(stage, sends_first, linked)) {
                transfer(linked, result);
                has_moved = true;
            }
        }
    }
    for (const stage_state *own = stages; own < stages + pipeline.stages; own++)
        if (is_pending(own))
            return DEADLOCK;
    for (const stage_state *own = stages; own < stages + pipeline.stages; own++) {
        for (int direction = 0; direction < 2; direction++)
            if (own->taken[direction] != own->arrived[direction] ||
                own->passes[direction] !=
                    (direction < directions ? pipeline.micro_batches * pipeline.chunks : 0))
                return WRONG_PASSES;
        result->time = own->time > result->time ? own->time : result->time;
    }
    return FINISHED;
}
