/* Branch and bound over the options for given degrees. Options are tried simplest first, and only a
 * strictly better one replaces the best so far. A branch is skipped only where a lower bound shows
 * that it holds nothing better. */
#include "planner/tuning.h"

#include <stdlib.h>

typedef struct {
    ost_tuner *tuner;
    const ost_problem *problem;
    ost_tuned *best;
    ost_options micro_batches, interleaves, shardings;
    bool tries_order[OST_PLAN_ORDERS];
    ost_comm_cost comm[OST_MAX_OPTIONS][OST_PLAN_ORDERS]; /* by sharding, once they are needed */
    /* The configuration that is being tried. */
    ost_config config;
    ost_compute_cost compute;
    ost_cutter cutter;
} tuning;

void ost_options_dividing(ost_options *options, int32_t number, int32_t fixed)
{
    options->values[0] = fixed == OST_FREE ? 1 : fixed;
    options->count = 1;
    if (fixed != OST_FREE)
        return;
    for (int32_t divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0)
            options->values[options->count++] = divisor;
    for (int32_t k = options->count - 1; k >= 0; k--)
        if (options->values[k] * options->values[k] != number)
            options->values[options->count++] = number / options->values[k];
}

static bool allows(int32_t fixed, int32_t value)
{
    return fixed == OST_FREE || fixed == value;
}

static bool is_impossible(ost_tuner *tuner, const ost_config *config, ost_violation violation)
{
    if (violation > tuner->violation) {
        tuner->violation = violation;
        tuner->nearest = *config;
    }
    return violation != OST_VIOLATION_NONE;
}

static bool cannot_win(const tuning *state, double least_seconds)
{
    return state->best->fits && least_seconds >= state->best->cost;
}

/* Whether the last stage's bytes for a layer, which are the fewest, rule out every partition. */
static bool is_too_large(const tuning *state, const ost_config *config)
{
    const ost_model *model = &state->problem->model;
    ost_linear last;
    ost_memory_by_layers(state->problem, config, &state->compute, config->pp - 1, 1, &last);
    const double least =
        (model->layers * last.per_layer + model->dense_layers * last.per_dense + last.base) /
        config->pp;
    /* The margin is for rounding, as the stages' own sums decide. */
    const double bound = state->best->fits ? state->cutter.limit : state->best->cost;
    return least > 1.000001 * bound && least > 1.000001 * state->cutter.limit;
}

/* Whether an earlier order places the ranks alike, as they differ only in axes of degree 1. */
static bool repeats_an_order(const ost_config *config, int32_t order)
{
    int32_t keys[OST_PLAN_ORDERS] = {0};
    for (int32_t each = 0; each <= order; each++)
        for (int32_t k = 0; k < OST_PLAN_AXES; k++)
            if (ost_config_degree(config, ost_plan_orders[each][k]) > 1)
                keys[each] = 4 * keys[each] + (int32_t)ost_plan_orders[each][k] + 1;
    for (int32_t each = 0; each < order; each++)
        if (keys[each] == keys[order])
            return true;
    return false;
}

static void try_orders(tuning *state, ost_comm_cost comm[OST_PLAN_ORDERS])
{
    ost_config *config = &state->config;
    int32_t possible = -1;
    for (config->order = 0; config->order < OST_PLAN_ORDERS; config->order++) {
        if (!state->tries_order[config->order] ||
            is_impossible(state->tuner, config, ost_config_order_violation(state->problem, config)))
            continue;
        const bool is_first = possible < 0;
        possible = is_first ? config->order : possible;
        if (is_first && is_too_large(state, config))
            return;
        if (is_first && !ost_cutter_measure(&state->cutter, &state->compute))
            break;
        if (!comm[config->order].mp.members)
            comm[config->order] = ost_comm_cost_of(state->problem, config);
        const ost_timing timing =
            ost_timing_of(state->problem, config, &state->compute, &comm[config->order]);
        if (!cannot_win(state, ost_timing_lower_bound(&timing, &state->problem->model)))
            ost_cutter_offer_fastest(&state->cutter, &timing);
    }
    config->order = possible;
    if (possible >= 0 && !state->best->fits)
        ost_cutter_offer_smallest(&state->cutter);
}

/* Whether some sharding could win, judged as if it divided the state fully and cost nothing. */
static bool is_promising(tuning *state)
{
    const ost_problem *problem = state->problem;
    ost_config config = state->config;
    config.sharding = ost_config_replicas(&config);
    config.sharding_stage = OST_SHARD_OPTIMIZER;
    if (cannot_win(state, ost_timing_compute_bound(problem, &config, &state->compute)) ||
        (config.pp > 1 && is_too_large(state, &config)))
        return false;
    for (config.order = 0; config.order < OST_PLAN_ORDERS; config.order++) {
        if (!state->tries_order[config.order])
            continue;
        ost_comm_cost comm = ost_comm_cost_of(problem, &config);
        comm.dense = (ost_sync_cost){{.members = config.sharding}, {.members = 1}};
        comm.experts =
            (ost_sync_cost){{.members = ost_config_expert_replicas(&config)}, {.members = 1}};
        const ost_timing timing = ost_timing_of(problem, &config, &state->compute, &comm);
        if (!cannot_win(state, ost_timing_lower_bound(&timing, &problem->model)))
            return true;
    }
    return false;
}

static void try_shardings(tuning *state)
{
    ost_config *config = &state->config;
    const int32_t fixed = state->tuner->fixed.sharding_stage;
    for (int32_t stage = OST_SHARD_OPTIMIZER; stage <= OST_SHARD_WEIGHTS; stage++) {
        for (int32_t k = 0; allows(fixed, stage) && k < state->shardings.count; k++) {
            config->sharding = state->shardings.values[k];
            config->sharding_stage = stage;
            if (!is_impossible(state->tuner, config, ost_config_sharding_violation(config)))
                try_orders(state, state->comm[k]);
        }
    }
}

static void try_interleaves(tuning *state)
{
    ost_config *config = &state->config;
    state->compute = ost_compute_cost_of(state->problem, config);
    if (config->recompute == OST_RECOMPUTE_SELECTIVE && !state->compute.layer.recompute &&
        state->tuner->fixed.recompute == OST_FREE)
        return; /* It is the same as none. */
    for (int32_t k = 0; k < state->interleaves.count; k++) {
        config->interleave = state->interleaves.values[k];
        const ost_violation violation = ost_config_interleave_violation(state->problem, config);
        if (!is_impossible(state->tuner, config, violation) && is_promising(state))
            try_shardings(state);
    }
}

static void try_micro_batches(tuning *state)
{
    ost_config *config = &state->config;
    for (int32_t k = 0; k < state->micro_batches.count; k++) {
        config->micro_batch = state->micro_batches.values[k];
        if (!is_impossible(state->tuner, config,
                           ost_config_batch_violation(state->problem, config)))
            try_interleaves(state);
    }
}

static void try_recomputations(tuning *state)
{
    const ost_config *fixed = &state->tuner->fixed;
    ost_config *config = &state->config;
    for (int32_t k = 0; k < state->shardings.count; k++)
        for (int32_t order = 0; order < OST_PLAN_ORDERS; order++)
            state->comm[k][order].mp.members = 0;
    const bool can_split = config->mp > 1 || fixed->sequence_parallel != OST_FREE;
    for (config->recompute = 0; config->recompute < OST_RECOMPUTE_KINDS; config->recompute++)
        for (config->sequence_parallel = 0; config->sequence_parallel <= can_split;
             config->sequence_parallel++)
            if (allows(fixed->recompute, config->recompute) &&
                allows(fixed->sequence_parallel, config->sequence_parallel))
                try_micro_batches(state);
}

static void try_expert_layouts(tuning *state)
{
    const ost_problem *problem = state->problem;
    const ost_config *fixed = &state->tuner->fixed;
    ost_config *config = &state->config;
    const ost_cluster *cluster = &problem->cluster;
    const int32_t ranks = problem->model.experts ? cluster->devices / config->pp : 1;
    ost_options etps, eps;
    ost_options_dividing(&etps, ranks, fixed->etp);
    ost_options_dividing(&eps, ranks, fixed->ep);
    for (int32_t i = 0; i < etps.count; i++) {
        config->etp = etps.values[i];
        if (fixed->etp == OST_FREE && ost_crosses_hosts(cluster, config->etp, 1))
            continue;
        for (int32_t k = 0; k < eps.count; k++) {
            config->ep = eps.values[k];
            const ost_violation violation = ost_config_experts_violation(problem, config);
            if (!is_impossible(state->tuner, config, violation))
                try_recomputations(state);
        }
    }
}

/* mp crosses hosts only if the fixed choices leave it no other way. Returns whether any order is
 * left. */
static bool choose_orders(tuning *state)
{
    const ost_config *fixed = &state->tuner->fixed, *config = &state->config;
    const ost_cluster *cluster = &state->problem->cluster;
    const bool is_given = fixed->mp != OST_FREE || (fixed->dp != OST_FREE && fixed->pp != OST_FREE);
    const bool may_cross = fixed->order == OST_FREE
                               ? is_given && ost_crosses_hosts(cluster, config->mp, 1)
                               : is_given || ost_plan_orders[fixed->order][2] != OST_MP;
    bool has_any = false;
    for (int32_t order = 0; order < OST_PLAN_ORDERS; order++) {
        const int32_t stride = ost_config_stride(config, order, OST_MP);
        state->tries_order[order] =
            (fixed->order == OST_FREE ? !repeats_an_order(config, order) : fixed->order == order) &&
            (may_cross || !ost_crosses_hosts(cluster, config->mp, stride));
        has_any |= state->tries_order[order];
    }
    state->tuner->has_skipped_mp |= !has_any;
    return has_any;
}

static void list_options(tuning *state)
{
    const ost_config *fixed = &state->tuner->fixed, *config = &state->config;
    const int32_t replicas = ost_config_replicas(config);
    ost_options_dividing(&state->micro_batches, state->problem->global_batch / config->dp,
                         fixed->micro_batch);
    ost_options_dividing(&state->shardings, replicas,
                         fixed->sharding == OST_SHARD_ALL_OF_DP ? replicas : fixed->sharding);
    ost_options *interleaves = &state->interleaves;
    ost_options_dividing(interleaves, 1, fixed->interleave);
    if (fixed->interleave != OST_FREE || config->pp == 1)
        return;
    for (int32_t chunks = 2; chunks * config->pp <= state->problem->model.layers + 2; chunks++)
        if (ost_cutter_tries(&state->cutter, config->pp, chunks))
            interleaves->values[interleaves->count++] = chunks;
}

ost_status ost_tune(ost_tuner *tuner, const ost_config *degrees, ost_tuned *best, ost_error *error)
{
    if (is_impossible(tuner, degrees, ost_config_degrees_violation(tuner->problem, degrees)))
        return OST_OK;
    tuning *state = malloc(sizeof *state);
    if (!state)
        return ost_fail_memory(error);
    state->tuner = tuner;
    state->problem = state->cutter.problem = tuner->problem;
    state->best = state->cutter.best = best;
    state->config = *degrees;
    state->cutter.config = &state->config;
    state->cutter.limit = floor(ost_problem_capacity(tuner->problem) * (1 - tuner->headroom));
    state->cutter.allows_uneven = tuner->allows_uneven;
    state->cutter.has_fixed_interleave = tuner->fixed.interleave != OST_FREE;
    if (choose_orders(state)) {
        list_options(state);
        try_expert_layouts(state);
    }
    free(state);
    return OST_OK;
}
