#include "planner/timing.h"

/* Adam reads a gradient and three states, and writes them and a weight; clipping reads once more.
 */
enum { UPDATE_BYTES = 2 * OST_GRADIENT_BYTES + 2 * OST_OPTIMIZER_BYTES + OST_WEIGHT_BYTES };

static double total(const ost_time *time)
{
    double sum = 0;
#define ADD(name) sum += time->name;
    OST_TIME_USES(ADD)
#undef ADD
    return sum;
}

static void add(ost_time *sum, const ost_time *time, double times)
{
#define ADD(name) sum->name += times * time->name;
    OST_TIME_USES(ADD)
#undef ADD
}

static double beyond(double seconds, double cover)
{
    return seconds > cover ? seconds - cover : 0;
}

static double gradient_bytes(const ost_problem *problem, double parameters)
{
    return parameters * (problem->gradient_fp32_sync ? OST_GRADIENT_BYTES : OST_WEIGHT_BYTES);
}

static ost_time time_on_mp(const ost_problem *problem, const ost_choice *choice,
                           const ost_work *work, const ost_wire *mp, const ost_part *part)
{
    /* Sequence parallelism makes a reduce-scatter and an all-gather of each all-reduce. */
    const int32_t calls = choice->mp == 1 ? 0 : choice->sequence_parallel ? 2 : 1;
    const double sum = calls == 2 ? 2 * ost_wire_all_gather(mp, work->hidden_bytes)
                                  : ost_wire_all_reduce(mp, work->hidden_bytes);
    ost_time time = {
        .compute = part->forward + part->backward,
        .recompute = part->recompute,
        .mp = part->sums * sum,
    };
    const double launches = part->launches + part->sums * calls;
    time.launch = beyond(launches * problem->constants.launch_seconds, total(&time));
    return time;
}

/* What traffic adds to a pass of length `cover` that it runs beside. */
static double exposed(const ost_problem *problem, double traffic, double cover)
{
    return traffic - problem->constants.overlap_efficiency * (traffic < cover ? traffic : cover);
}

/* Adds the traffic along dp, and the update. Only a layer has neighbours, behind whose kernels it
 * can hide that traffic. It cannot hide behind mp's, which needs the same links. */
static void add_dp(const ost_problem *problem, const ost_choice *choice, const ost_wires *wires,
                   const ost_part *part, bool is_layer, ost_part_time *time)
{
    const bool streams = ost_choice_shards(choice, OST_SHARD_GRADIENTS);
    const bool overlaps = is_layer && problem->overlap_gradients;
    const double kernels = part->forward + part->backward + part->recompute;
    const double stretch = is_layer ? (kernels + time->each.launch) / kernels : 0;
    const double forward = stretch * part->forward;
    const double backward = stretch * (part->backward + part->recompute);

    /* Unless they leave one by one, a stage's layers travel in one call. */
    const double together =
        is_layer && !overlaps && !streams ? (double)problem->model.layers / choice->pp : 1;
    const double weights = together * OST_WEIGHT_BYTES * part->parameters;
    const double gradients = together * gradient_bytes(problem, part->parameters);
    const double scatter = ost_wire_all_gather(&wires->shards, gradients) / together;
    const double gather = ost_wire_all_gather(&wires->shards, weights) / together;
    const double across =
        ost_wire_all_reduce(&wires->copies, gradients / choice->sharding) / together;

    if (streams) {
        const bool regathers = ost_choice_shards(choice, OST_SHARD_WEIGHTS);
        const double in_backward = scatter + (regathers ? gather : 0);
        time->each.dp = exposed(problem, in_backward, backward);
        time->once.dp = exposed(problem, across, overlaps ? beyond(backward, in_backward) : 0);
        (regathers ? &time->each : &time->once)->dp += exposed(problem, gather, forward);
    } else {
        time->once.dp = exposed(problem, scatter + across, overlaps ? backward : 0) +
                        exposed(problem, gather, overlaps ? forward : 0);
    }
    time->once.optimizer =
        ost_work_traffic_seconds(problem, UPDATE_BYTES * part->parameters / choice->sharding);
}

/* A rank sends its share of the states forward and of their gradient back, once for each chunk.
 * Without sequence parallelism, the receivers then gather the shares. */
static double transfer_seconds(const ost_choice *choice, const ost_work *work,
                               const ost_wires *wires)
{
    if (choice->pp == 1)
        return 0;
    const double gather =
        choice->sequence_parallel ? 0 : ost_wire_all_gather(&wires->mp, work->hidden_bytes);
    return 2.0 * choice->interleave *
           (ost_wire_send(&wires->pp, work->hidden_bytes / choice->mp) + gather);
}

static double forward_share(const ost_part *part)
{
    return part->forward / (part->forward + part->backward + part->recompute);
}

ost_timing ost_timing_of(const ost_problem *problem, const ost_choice *choice, const ost_work *work,
                         const ost_wires *wires)
{
    const ost_model *model = &problem->model;
    ost_timing timing = {
        .embedding.each = time_on_mp(problem, choice, work, &wires->mp, &work->embedding),
        .layer.each = time_on_mp(problem, choice, work, &wires->mp, &work->layer),
        .head.each = time_on_mp(problem, choice, work, &wires->mp, &work->head),
        .transfers = transfer_seconds(choice, work, wires),
        .micro_batches = ost_choice_micro_batches(problem, choice),
        .forward_share = forward_share(&work->layer),
        .stages = choice->pp,
        .chunks = choice->interleave,
    };
    /* The loss needs each token's largest logit, its target's and their sum. */
    timing.head.each.mp += 3 * ost_wire_all_reduce(&wires->mp, 4 * work->tokens);
    add_dp(problem, choice, wires, &work->embedding, false, &timing.embedding);
    add_dp(problem, choice, wires, &work->layer, true, &timing.layer);
    add_dp(problem, choice, wires, &work->head, false, &timing.head);
    if (model->tied_embeddings && choice->pp > 1) {
        const double table = ost_model_table_parameters(model, choice->mp);
        timing.embedding.once.pp = timing.head.once.pp =
            ost_wire_send(&wires->pp, gradient_bytes(problem, table));
    }
    timing.each = (ost_order_queue){timing.transfers, total(&timing.layer.each)};
    timing.once = (ost_order_queue){0, total(&timing.layer.once)};
    timing.way_through = total(&timing.embedding.each) + model->layers * timing.each.per_layer +
                         total(&timing.head.each) + choice->pp * timing.transfers;
    return timing;
}

static double at_ends(const ost_timing *timing, int32_t stage, bool is_once)
{
    const ost_part_time *first = &timing->embedding, *last = &timing->head;
    return (stage == 0 ? total(is_once ? &first->once : &first->each) : 0) +
           (stage == timing->stages - 1 ? total(is_once ? &last->once : &last->each) : 0);
}

/* How many more micro-batches a stage sends forward before its first one must have come back. */
static int32_t lead(int32_t later_stages, int32_t micro_batches)
{
    return later_stages < micro_batches ? later_stages : micro_batches - 1;
}

static double path_seconds(const void *context, int32_t stage, int32_t before, int32_t layers)
{
    const ost_timing *timing = context;
    const double own = ost_line_at(timing->each, layers) + at_ends(timing, stage, false);
    const double busy = timing->micro_batches * own + ost_line_at(timing->once, layers) +
                        at_ends(timing, stage, true);
    /* Interleaved stages are equal, and wait for one chunk of each other stage. */
    if (timing->chunks > 1)
        return busy + (timing->way_through - own) / timing->chunks;
    const double earlier = stage == 0 ? 0
                                      : total(&timing->embedding.each) + stage * timing->transfers +
                                            before * timing->each.per_layer;
    /* While its first micro-batch is in the later stages it has only forward passes to do, and
     * while its last one is, only backward passes. With few micro-batches that is the same wait. */
    const double later = stage == timing->stages - 1 ? 0 : timing->way_through - earlier - own;
    const int32_t ahead = lead(timing->stages - 1 - stage, timing->micro_batches);
    const double first_wait = beyond(later, ahead * own * timing->forward_share);
    const double last_wait = beyond(later, ahead * own * (1 - timing->forward_share));
    return earlier + busy + first_wait + (ahead + 1 < timing->micro_batches ? last_wait : 0);
}

ost_stage_cost ost_timing_cost(const ost_timing *timing)
{
    return (ost_stage_cost){path_seconds, timing};
}

/* A path is at least a way through, over the chunks, and this many of the stage's micro-batches. */
static double least_repeats(int32_t micro_batches, int32_t chunks, int32_t later_stages,
                            double forward)
{
    const double hidden = chunks > 1 ? 0 : lead(later_stages, micro_batches) * forward;
    return micro_batches - 1.0 / chunks - hidden;
}

static ost_order_queue floor_line(const ost_timing *timing, int32_t later_stages, double each,
                                  double once)
{
    const double repeats =
        least_repeats(timing->micro_batches, timing->chunks, later_stages, timing->forward_share);
    return (ost_order_queue){
        .base = timing->way_through / timing->chunks + repeats * (timing->transfers + each) + once,
        .per_layer = repeats * timing->each.per_layer + timing->once.per_layer,
    };
}

ost_order_queue ost_timing_stage_floor(const ost_timing *timing, int32_t stage)
{
    return floor_line(timing, timing->stages - 1 - stage, at_ends(timing, stage, false),
                      at_ends(timing, stage, true));
}

double ost_timing_floor(const ost_timing *timing, int32_t layers)
{
    const int32_t stages = timing->stages, fullest = (layers + stages - 1) / stages;
    const double each = total(&timing->embedding.each) + total(&timing->head.each);
    const double once = total(&timing->embedding.once) + total(&timing->head.once);
    const ost_order_queue mean = floor_line(timing, stages - 1, each / stages, once / stages);
    const double by_mean = mean.base + mean.per_layer * layers / stages;
    const double by_fullest = ost_line_at(floor_line(timing, stages - 1, 0, 0), fullest);
    return by_mean > by_fullest ? by_mean : by_fullest;
}

double ost_timing_floor_of_work(const ost_problem *problem, const ost_choice *choice,
                                const ost_work *work)
{
    const ost_part *layer = &work->layer;
    const double device = layer->forward + layer->backward + layer->recompute;
    const double host = layer->launches * problem->constants.launch_seconds;
    const double repeats = least_repeats(ost_choice_micro_batches(problem, choice),
                                         choice->interleave, choice->pp - 1, forward_share(layer));
    return (1.0 / choice->interleave + repeats / choice->pp) * problem->model.layers *
           (device > host ? device : host);
}

static void add_part(const ost_timing *timing, ost_time *sum, const ost_part_time *part,
                     int32_t count)
{
    add(sum, &part->each, (double)count * timing->micro_batches);
    add(sum, &part->once, count);
}

ost_time ost_timing_uses(const ost_timing *timing, int32_t stage, int32_t layers, double seconds)
{
    ost_time uses = {.pp = timing->micro_batches * timing->transfers};
    add_part(timing, &uses, &timing->embedding, stage == 0);
    add_part(timing, &uses, &timing->layer, layers);
    add_part(timing, &uses, &timing->head, stage == timing->stages - 1);
    if (timing->stages > 1)
        uses.bubble = beyond(seconds, total(&uses));
    return uses;
}
