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

/* The time that communication adds to kernels of length `cover` with which it overlaps. */
static double exposed(const ost_problem *problem, double traffic, double cover)
{
    return traffic - problem->constants.overlap_efficiency * (traffic < cover ? traffic : cover);
}

static double kernel_seconds(const ost_module_cost *module)
{
    return module->forward + module->backward + module->recompute;
}

static double launch_seconds(const ost_problem *problem, double launches)
{
    return launches * problem->constants.launch_seconds / problem->constants.kernel_speed;
}

/* The CPU must learn how many tokens each expert has, so it cannot run ahead of the device. */
static double routing_seconds(const ost_problem *problem, const ost_module_cost *module)
{
    return module->dispatches / 2 * problem->constants.routing_seconds /
           problem->constants.kernel_speed;
}

/* Sequence parallelism makes a reduce-scatter and an all-gather of each all-reduce. The all-gather
 * feeds a matmul, so it has that matmul's precision. */
static double mp_seconds(const ost_problem *problem, const ost_config *config,
                         const ost_compute_cost *compute, const ost_axis_cost *mp,
                         const ost_module_cost *module)
{
    const double bytes = compute->hidden_bytes;
    if (!config->sequence_parallel)
        return module->all_reduces * ost_all_reduce_seconds(mp, bytes);
    const double gathered = problem->precision == OST_PRECISION_FP8 ? bytes / 2 : bytes;
    const double sum = ost_all_gather_seconds(mp, bytes) + ost_all_gather_seconds(mp, gathered);
    return exposed(problem, module->all_reduces * sum,
                   problem->overlap ? module->split_seconds : 0);
}

/* The keys and values go round a ring, while attention works on those that have arrived. */
static double cp_seconds(const ost_problem *problem, const ost_compute_cost *compute,
                         const ost_axis_cost *cp, const ost_module_cost *module)
{
    const double ring = (cp->members - 1) * ost_send_seconds(cp, compute->kv_bytes);
    return exposed(problem, module->kv_rings * ring,
                   problem->overlap ? module->attention_seconds : 0);
}

/* Each way, tokens take an all-to-all along ep, and an all-gather or reduce-scatter along etp. */
static double ep_seconds(const ost_problem *problem, const ost_config *config,
                         const ost_compute_cost *compute, const ost_comm_cost *comm,
                         const ost_module_cost *module)
{
    const double routed = compute->hidden_bytes / config->mp;
    const double received =
        routed * problem->model.experts_per_token * (config->ep > 1 ? problem->imbalance : 1);
    const double all_to_all = comm->ep.call_seconds + routed * comm->ep.seconds_per_byte;
    const double gather = ost_all_gather_seconds(&comm->etp, config->etp * received);
    return 2 * module->dispatches * (all_to_all + gather);
}

static ost_time micro_batch_time(const ost_problem *problem, const ost_config *config,
                                 const ost_compute_cost *compute, const ost_comm_cost *comm,
                                 const ost_module_cost *module)
{
    ost_time time = {
        .compute = module->forward + module->backward,
        .recompute = module->recompute,
        .mp = mp_seconds(problem, config, compute, &comm->mp, module),
        .cp = cp_seconds(problem, compute, &comm->cp, module),
        .ep = ep_seconds(problem, config, compute, comm, module),
    };
    const int32_t calls = config->mp == 1 ? 0 : config->sequence_parallel ? 2 : 1;
    const double launches = module->launches + module->all_reduces * calls;
    time.launch =
        beyond(launch_seconds(problem, launches), total(&time)) + routing_seconds(problem, module);
    return time;
}

/* The seconds of each step that keeps a module's weights in step. */
typedef struct {
    double scatter, across, gather, update;
} sync_time;

/* `together` modules share each call. */
static void add_sync(sync_time *sum, const ost_problem *problem, const ost_sync_cost *sync,
                     double parameters, double together)
{
    if (!parameters)
        return;
    const double shards = sync->shards.members;
    const double weights = together * OST_WEIGHT_BYTES * parameters;
    const double gradients = together * gradient_bytes(problem, parameters);
    sum->scatter += ost_all_gather_seconds(&sync->shards, gradients) / together;
    sum->across += ost_all_reduce_seconds(&sync->replicas, gradients / shards) / together;
    sum->gather += ost_all_gather_seconds(&sync->shards, weights) / together;
    sum->update += ost_memory_access_seconds(problem, UPDATE_BYTES * parameters / shards);
}

/* Adds the communication along dp, and the optimizer's update. Only a layer's communication can
 * overlap with the kernels of other layers. It cannot overlap with mp's, which needs the same
 * links. */
static void add_dp(const ost_problem *problem, const ost_config *config, const ost_comm_cost *comm,
                   const ost_module_cost *module, bool is_layer, ost_module_time *time)
{
    const bool streams = ost_config_shards(config, OST_SHARD_GRADIENTS);
    const bool overlaps = is_layer && problem->overlap_gradients;
    const double kernels = kernel_seconds(module);
    const double slowdown = is_layer ? (kernels + time->each.launch) / kernels : 0;
    const double forward = slowdown * module->forward;
    const double backward = slowdown * (module->backward + module->recompute);

    /* Unless they are reduced one by one, a stage's layers are reduced in one call. */
    const double together =
        is_layer && !overlaps && !streams ? (double)problem->model.layers / config->pp : 1;
    sync_time sync = {0};
    add_sync(&sync, problem, &comm->dense, module->parameters, together);
    add_sync(&sync, problem, &comm->experts, module->expert_parameters, together);

    if (streams) {
        const bool regathers = ost_config_shards(config, OST_SHARD_WEIGHTS);
        const double in_backward = sync.scatter + (regathers ? sync.gather : 0);
        time->each.dp = exposed(problem, in_backward, backward);
        time->once.dp = exposed(problem, sync.across, overlaps ? beyond(backward, in_backward) : 0);
        (regathers ? &time->each : &time->once)->dp += exposed(problem, sync.gather, forward);
    } else {
        /* A chunk is reduced while a whole group of micro-batches goes through the next one. */
        const int32_t all = ost_config_micro_batches(problem, config);
        const int32_t group = config->interleave == 1 ? 1 : config->pp < all ? config->pp : all;
        const double passes = overlaps ? group : 0;
        time->once.dp = exposed(problem, sync.scatter + sync.across, passes * backward) +
                        exposed(problem, sync.gather, passes * forward);
    }
    time->once.optimizer = sync.update;
}

static ost_module_time module_time(const ost_problem *problem, const ost_config *config,
                                   const ost_compute_cost *compute, const ost_comm_cost *comm,
                                   const ost_module_cost *module, bool is_layer)
{
    ost_module_time time = {.each = micro_batch_time(problem, config, compute, comm, module)};
    add_dp(problem, config, comm, module, is_layer, &time);
    return time;
}

/* A rank sends its share of the states forward and of their gradient back, once for each chunk.
 * Without sequence parallelism, the receivers then gather the shares. Only an interleaved stage has
 * other work ready meanwhile. */
static double p2p_seconds(const ost_problem *problem, const ost_config *config,
                          const ost_compute_cost *compute, const ost_comm_cost *comm)
{
    if (config->pp == 1)
        return 0;
    const double gather =
        config->sequence_parallel ? 0 : ost_all_gather_seconds(&comm->mp, compute->hidden_bytes);
    const double send = ost_send_seconds(&comm->pp, compute->hidden_bytes / config->mp);
    const double stage = kernel_seconds(&compute->layer) * problem->model.layers / config->pp;
    const double cover = problem->overlap && config->interleave > 1 ? stage : 0;
    return exposed(problem, 2.0 * config->interleave * send, cover) +
           2.0 * config->interleave * gather;
}

static double forward_share(const ost_module_cost *module)
{
    return module->forward / kernel_seconds(module);
}

static ost_linear line_of(double base, const ost_time *layer, const ost_time *dense)
{
    return (ost_linear){base, total(layer), total(dense) - total(layer)};
}

ost_timing ost_timing_of(const ost_problem *problem, const ost_config *config,
                         const ost_compute_cost *compute, const ost_comm_cost *comm)
{
    const ost_model *model = &problem->model;
    ost_timing timing = {
        .embedding = module_time(problem, config, compute, comm, &compute->embedding, false),
        .layer = module_time(problem, config, compute, comm, &compute->layer, true),
        .head = module_time(problem, config, compute, comm, &compute->head, false),
        .p2p = p2p_seconds(problem, config, compute, comm),
        .forward_share = forward_share(&compute->layer),
        .pipeline = ost_config_pipeline(problem, config),
    };
    timing.dense = model->dense_layers
                       ? module_time(problem, config, compute, comm, &compute->dense, true)
                       : timing.layer;
    /* The loss needs each token's largest logit, its target's and their sum. */
    timing.head.each.mp += 3 * ost_all_reduce_seconds(&comm->mp, 4 * compute->tokens);
    if ((model->tied_embeddings || model->mtp_layers) && config->pp > 1) {
        const double table = ost_model_table_parameters(model, config->mp);
        timing.embedding.once.pp = timing.head.once.pp =
            ost_send_seconds(&comm->pp, gradient_bytes(problem, table));
    }
    timing.each = line_of(timing.p2p, &timing.layer.each, &timing.dense.each);
    timing.once = line_of(0, &timing.layer.once, &timing.dense.once);
    timing.first_each = total(&timing.embedding.each);
    timing.first_once = total(&timing.embedding.once);
    timing.last_each = total(&timing.head.each);
    timing.last_once = total(&timing.head.once);
    timing.round_trip = timing.first_each + timing.last_each + (config->pp - 1) * timing.p2p +
                        ost_linear_at(timing.each, model->layers, model->dense_layers);
    timing.idle = ost_pipeline_idle(&timing.pipeline);
    return timing;
}

static double at_ends(const ost_timing *timing, int32_t stage, double first, double last)
{
    return (stage == 0 ? first : 0) + (stage == timing->pipeline.stages - 1 ? last : 0);
}

/* How many more micro-batches a stage of one chunk sends forward before its first one must have
 * come back. */
static double ahead_of(const ost_pipeline *pipeline, int32_t stage)
{
    return (double)(ost_pipeline_held(pipeline, stage) - 1);
}

static double path_seconds(const void *context, const ost_stage *stage)
{
    const ost_timing *timing = context;
    const ost_pipeline *pipeline = &timing->pipeline;
    const int32_t index = stage->index;
    const double own = ost_linear_at(timing->each, stage->layers, stage->dense) +
                       at_ends(timing, index, timing->first_each, timing->last_each);
    const double busy = pipeline->micro_batches * own +
                        ost_linear_at(timing->once, stage->layers, stage->dense) +
                        at_ends(timing, index, timing->first_once, timing->last_once);
    /* An interleaved stage idles as it would among stages of the others' mean length. */
    if (pipeline->chunks > 1)
        return busy + timing->idle * (timing->round_trip - own) / (pipeline->stages - 1);
    const double earlier =
        index == 0 ? 0
                   : timing->first_each + (index - 1) * timing->p2p +
                         ost_linear_at(timing->each, stage->before, stage->dense_before);
    /* While its first micro-batch is in the later stages it has only forward passes to do, and
     * while its last one is, only backward passes. With few micro-batches that is the same wait. */
    const double later = index == pipeline->stages - 1 ? 0 : timing->round_trip - earlier - own;
    const double ahead = ahead_of(pipeline, index);
    const double first_wait = beyond(later, ahead * own * timing->forward_share);
    const double last_wait = beyond(later, ahead * own * (1 - timing->forward_share));
    return earlier + busy + first_wait + (ahead + 1 < pipeline->micro_batches ? last_wait : 0);
}

ost_stage_cost ost_timing_cost(const ost_timing *timing)
{
    return (ost_stage_cost){path_seconds, timing};
}

/* A stage's path takes at least one round trip divided by the chunks, plus this many of its own
 * micro-batches. The first stage has the fewest. */
static double least_repeats(const ost_pipeline *pipeline, int32_t stage, double forward)
{
    const double hidden = pipeline->chunks > 1 ? 0 : ahead_of(pipeline, stage) * forward;
    return pipeline->micro_batches - 1.0 / pipeline->chunks - hidden;
}

static ost_linear bound_by_layers(const ost_timing *timing, double repeats, double each,
                                  double once)
{
    return (ost_linear){
        .base =
            timing->round_trip / timing->pipeline.chunks + repeats * (timing->p2p + each) + once,
        .per_layer = repeats * timing->each.per_layer + timing->once.per_layer,
        .per_dense = repeats * timing->each.per_dense + timing->once.per_dense,
    };
}

ost_linear ost_timing_stage_bound(const ost_timing *timing, int32_t stage)
{
    return bound_by_layers(timing, least_repeats(&timing->pipeline, stage, timing->forward_share),
                           at_ends(timing, stage, timing->first_each, timing->last_each),
                           at_ends(timing, stage, timing->first_once, timing->last_once));
}

double ost_timing_lower_bound(const ost_timing *timing, const ost_model *model)
{
    const int32_t stages = timing->pipeline.stages, fullest = (model->layers + stages - 1) / stages;
    const double repeats = least_repeats(&timing->pipeline, 0, timing->forward_share);
    const ost_linear mean =
        bound_by_layers(timing, repeats, (timing->first_each + timing->last_each) / stages,
                        (timing->first_once + timing->last_once) / stages);
    const double by_mean =
        mean.base +
        (mean.per_layer * model->layers + mean.per_dense * model->dense_layers) / stages;
    const double by_fullest =
        ost_linear_least(bound_by_layers(timing, repeats, 0, 0), fullest, model->dense_layers);
    return by_mean > by_fullest ? by_mean : by_fullest;
}

static double least_seconds(const ost_problem *problem, const ost_module_cost *layer)
{
    const double device = kernel_seconds(layer), host = launch_seconds(problem, layer->launches);
    return (device > host ? device : host) + routing_seconds(problem, layer);
}

double ost_timing_compute_bound(const ost_problem *problem, const ost_config *config,
                                const ost_compute_cost *compute)
{
    const ost_model *model = &problem->model;
    const ost_pipeline pipeline = ost_config_pipeline(problem, config);
    const double repeats = least_repeats(&pipeline, 0, forward_share(&compute->layer));
    const double round_trip =
        model->dense_layers * least_seconds(problem, &compute->dense) +
        (model->layers - model->dense_layers) * least_seconds(problem, &compute->layer);
    return (1.0 / config->interleave + repeats / config->pp) * round_trip;
}

static void add_module(const ost_timing *timing, ost_time *sum, const ost_module_time *module,
                       int32_t count)
{
    add(sum, &module->each, (double)count * timing->pipeline.micro_batches);
    add(sum, &module->once, count);
}

ost_time ost_timing_breakdown(const ost_timing *timing, const ost_stage *stage, double seconds)
{
    const ost_pipeline *pipeline = &timing->pipeline;
    ost_time breakdown = {.pp = pipeline->micro_batches * timing->p2p};
    add_module(timing, &breakdown, &timing->embedding, stage->index == 0);
    add_module(timing, &breakdown, &timing->dense, stage->dense);
    add_module(timing, &breakdown, &timing->layer, stage->layers - stage->dense);
    add_module(timing, &breakdown, &timing->head, stage->index == pipeline->stages - 1);
    if (pipeline->stages > 1)
        breakdown.bubble = beyond(seconds, total(&breakdown));
    return breakdown;
}
