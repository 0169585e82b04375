/* Models the time of a training step. */
#include "planner/timing.h"

/* Adam reads a gradient and three states, and writes them and a weight; clipping reads once more.
 */
enum { UPDATE_BYTES = 2 * OST_GRADIENT_BYTES + 2 * OST_OPTIMIZER_BYTES + OST_WEIGHT_BYTES };

static double total(const ost_time *time)
{
    double sum = 0;
#define ADD(name) sum += time->name;
    OST_TIME_BREAKDOWN(ADD)
#undef ADD
    return sum;
}

static void add(ost_time *sum, const ost_time *time, double times)
{
#define ADD(name) sum->name += times * time->name;
    OST_TIME_BREAKDOWN(ADD)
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

static ost_time time_on_mp(const ost_problem *problem, const ost_config *config,
                           const ost_compute_cost *compute, const ost_axis_cost *mp,
                           const ost_module_cost *module)
{
    /* Sequence parallelism makes a reduce-scatter and an all-gather of each all-reduce. */
    const int32_t calls = config->mp == 1 ? 0 : config->sequence_parallel ? 2 : 1;
    const double sum = calls == 2 ? 2 * ost_all_gather_seconds(mp, compute->hidden_bytes)
                                  : ost_all_reduce_seconds(mp, compute->hidden_bytes);
    ost_time time = {
        .compute = module->forward + module->backward,
        .recompute = module->recompute,
        .mp = module->all_reduces * sum,
    };
    const double launches = module->launches + module->all_reduces * calls;
    time.launch = beyond(launches * problem->constants.launch_seconds, total(&time));
    return time;
}

/* The time that communication adds to a pass of length `cover` with which it overlaps. */
static double exposed(const ost_problem *problem, double traffic, double cover)
{
    return traffic - problem->constants.overlap_efficiency * (traffic < cover ? traffic : cover);
}

/* Adds the communication along dp, and the optimizer's update. Only a layer's communication can
 * overlap with the kernels of other layers. It cannot overlap with mp's, which needs the same
 * links. */
static void add_dp(const ost_problem *problem, const ost_config *config, const ost_comm_cost *comm,
                   const ost_module_cost *module, bool is_layer, ost_module_time *time)
{
    const bool streams = ost_config_shards(config, OST_SHARD_GRADIENTS);
    const bool overlaps = is_layer && problem->overlap_gradients;
    const double kernels = module->forward + module->backward + module->recompute;
    const double slowdown = is_layer ? (kernels + time->each.launch) / kernels : 0;
    const double forward = slowdown * module->forward;
    const double backward = slowdown * (module->backward + module->recompute);

    /* Unless they are reduced one by one, a stage's layers are reduced in one call. */
    const double together =
        is_layer && !overlaps && !streams ? (double)problem->model.layers / config->pp : 1;
    const double weights = together * OST_WEIGHT_BYTES * module->parameters;
    const double gradients = together * gradient_bytes(problem, module->parameters);
    const double scatter = ost_all_gather_seconds(&comm->shards, gradients) / together;
    const double gather = ost_all_gather_seconds(&comm->shards, weights) / together;
    const double across =
        ost_all_reduce_seconds(&comm->replicas, gradients / config->sharding) / together;

    if (streams) {
        const bool regathers = ost_config_shards(config, OST_SHARD_WEIGHTS);
        const double in_backward = scatter + (regathers ? gather : 0);
        time->each.dp = exposed(problem, in_backward, backward);
        time->once.dp = exposed(problem, across, overlaps ? beyond(backward, in_backward) : 0);
        (regathers ? &time->each : &time->once)->dp += exposed(problem, gather, forward);
    } else {
        time->once.dp = exposed(problem, scatter + across, overlaps ? backward : 0) +
                        exposed(problem, gather, overlaps ? forward : 0);
    }
    time->once.optimizer =
        ost_memory_access_seconds(problem, UPDATE_BYTES * module->parameters / config->sharding);
}

/* A rank sends its share of the states forward and of their gradient back, once for each chunk.
 * Without sequence parallelism, the receivers then gather the shares. */
static double p2p_seconds(const ost_config *config, const ost_compute_cost *compute,
                          const ost_comm_cost *comm)
{
    if (config->pp == 1)
        return 0;
    const double gather =
        config->sequence_parallel ? 0 : ost_all_gather_seconds(&comm->mp, compute->hidden_bytes);
    return 2.0 * config->interleave *
           (ost_send_seconds(&comm->pp, compute->hidden_bytes / config->mp) + gather);
}

static double forward_share(const ost_module_cost *module)
{
    return module->forward / (module->forward + module->backward + module->recompute);
}

ost_timing ost_timing_of(const ost_problem *problem, const ost_config *config,
                         const ost_compute_cost *compute, const ost_comm_cost *comm)
{
    const ost_model *model = &problem->model;
    ost_timing timing = {
        .embedding.each = time_on_mp(problem, config, compute, &comm->mp, &compute->embedding),
        .layer.each = time_on_mp(problem, config, compute, &comm->mp, &compute->layer),
        .head.each = time_on_mp(problem, config, compute, &comm->mp, &compute->head),
        .p2p = p2p_seconds(config, compute, comm),
        .micro_batches = ost_config_micro_batches(problem, config),
        .forward_share = forward_share(&compute->layer),
        .stages = config->pp,
        .chunks = config->interleave,
    };
    /* The loss needs each token's largest logit, its target's and their sum. */
    timing.head.each.mp += 3 * ost_all_reduce_seconds(&comm->mp, 4 * compute->tokens);
    add_dp(problem, config, comm, &compute->embedding, false, &timing.embedding);
    add_dp(problem, config, comm, &compute->layer, true, &timing.layer);
    add_dp(problem, config, comm, &compute->head, false, &timing.head);
    if (model->tied_embeddings && config->pp > 1) {
        const double table = ost_model_table_parameters(model, config->mp);
        timing.embedding.once.pp = timing.head.once.pp =
            ost_send_seconds(&comm->pp, gradient_bytes(problem, table));
    }
    timing.each = (ost_linear){timing.p2p, total(&timing.layer.each)};
    timing.once = (ost_linear){0, total(&timing.layer.once)};
    timing.round_trip = total(&timing.embedding.each) + model->layers * timing.each.per_layer +
                        total(&timing.head.each) + config->pp * timing.p2p;
    return timing;
}

static double at_ends(const ost_timing *timing, int32_t stage, bool is_once)
{
    const ost_module_time *first = &timing->embedding, *last = &timing->head;
    return (stage == 0 ? total(is_once ? &first->once : &first->each) : 0) +
           (stage == timing->stages - 1 ? total(is_once ? &last->once : &last->each) : 0);
}

/* How many more micro-batches a stage sends forward before its first one must have come back. */
static int32_t warmup_micro_batches(int32_t later_stages, int32_t micro_batches)
{
    return later_stages < micro_batches ? later_stages : micro_batches - 1;
}

static double path_seconds(const void *context, int32_t stage, int32_t before, int32_t layers)
{
    const ost_timing *timing = context;
    const double own = ost_linear_at(timing->each, layers) + at_ends(timing, stage, false);
    const double busy = timing->micro_batches * own + ost_linear_at(timing->once, layers) +
                        at_ends(timing, stage, true);
    /* Interleaved stages are equal, and wait for one chunk of each other stage. */
    if (timing->chunks > 1)
        return busy + (timing->round_trip - own) / timing->chunks;
    const double earlier = stage == 0 ? 0
                                      : total(&timing->embedding.each) + stage * timing->p2p +
                                            before * timing->each.per_layer;
    /* While its first micro-batch is in the later stages it has only forward passes to do, and
     * while its last one is, only backward passes. With few micro-batches that is the same wait. */
    const double later = stage == timing->stages - 1 ? 0 : timing->round_trip - earlier - own;
    const int32_t ahead = warmup_micro_batches(timing->stages - 1 - stage, timing->micro_batches);
    const double first_wait = beyond(later, ahead * own * timing->forward_share);
    const double last_wait = beyond(later, ahead * own * (1 - timing->forward_share));
    return earlier + busy + first_wait + (ahead + 1 < timing->micro_batches ? last_wait : 0);
}

ost_stage_cost ost_timing_cost(const ost_timing *timing)
{
    return (ost_stage_cost){path_seconds, timing};
}

/* A stage's path takes at least one round trip divided by the chunks, plus this many of its own
 * micro-batches. */
static double least_repeats(int32_t micro_batches, int32_t chunks, int32_t later_stages,
                            double forward)
{
    const double hidden =
        chunks > 1 ? 0 : warmup_micro_batches(later_stages, micro_batches) * forward;
    return micro_batches - 1.0 / chunks - hidden;
}

static ost_linear bound_by_layers(const ost_timing *timing, int32_t later_stages, double each,
                                  double once)
{
    const double repeats =
        least_repeats(timing->micro_batches, timing->chunks, later_stages, timing->forward_share);
    return (ost_linear){
        .base = timing->round_trip / timing->chunks + repeats * (timing->p2p + each) + once,
        .per_layer = repeats * timing->each.per_layer + timing->once.per_layer,
    };
}

ost_linear ost_timing_stage_bound(const ost_timing *timing, int32_t stage)
{
    return bound_by_layers(timing, timing->stages - 1 - stage, at_ends(timing, stage, false),
                           at_ends(timing, stage, true));
}

double ost_timing_lower_bound(const ost_timing *timing, int32_t layers)
{
    const int32_t stages = timing->stages, fullest = (layers + stages - 1) / stages;
    const double each = total(&timing->embedding.each) + total(&timing->head.each);
    const double once = total(&timing->embedding.once) + total(&timing->head.once);
    const ost_linear mean = bound_by_layers(timing, stages - 1, each / stages, once / stages);
    const double by_mean = mean.base + mean.per_layer * layers / stages;
    const double by_fullest = ost_linear_at(bound_by_layers(timing, stages - 1, 0, 0), fullest);
    return by_mean > by_fullest ? by_mean : by_fullest;
}

double ost_timing_compute_bound(const ost_problem *problem, const ost_config *config,
                                const ost_compute_cost *compute)
{
    const ost_module_cost *layer = &compute->layer;
    const double device = layer->forward + layer->backward + layer->recompute;
    const double host = layer->launches * problem->constants.launch_seconds;
    const double repeats = least_repeats(ost_config_micro_batches(problem, config),
                                         config->interleave, config->pp - 1, forward_share(layer));
    return (1.0 / config->interleave + repeats / config->pp) * problem->model.layers *
           (device > host ? device : host);
}

static void add_module(const ost_timing *timing, ost_time *sum, const ost_module_time *module,
                       int32_t count)
{
    add(sum, &module->each, (double)count * timing->micro_batches);
    add(sum, &module->once, count);
}

ost_time ost_timing_breakdown(const ost_timing *timing, int32_t stage, int32_t layers,
                              double seconds)
{
    ost_time breakdown = {.pp = timing->micro_batches * timing->p2p};
    add_module(timing, &breakdown, &timing->embedding, stage == 0);
    add_module(timing, &breakdown, &timing->layer, layers);
    add_module(timing, &breakdown, &timing->head, stage == timing->stages - 1);
    if (timing->stages > 1)
        breakdown.bubble = beyond(seconds, total(&breakdown));
    return breakdown;
}
