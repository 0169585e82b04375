/* Branch and bound over the options for given degrees. Options are tried simplest first, and only a
 * strictly better one replaces the best so far. A branch is skipped only where a lower bound shows
 * that it holds nothing better. */
#include "planner/tuning.h"

#include <math.h>
#include <stdlib.h>

#include "planner/memory.h"
#include "planner/timing.h"

typedef struct {
    ost_tuner *tuner;
    const ost_problem *problem;
    ost_tuned *best;
    ost_options micro_batches, interleaves, shardings;
    ost_comm_cost comm[OST_MAX_OPTIONS][OST_PLAN_ORDERS]; /* by sharding */
    /* The configuration that is being tried. */
    ost_config config;
    ost_compute_cost compute;
    ost_partition even, uneven;
    ost_linear bytes[OST_PLAN_MAX_LAYERS];
    bool even_fits;
    ost_partitioner partitioner;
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

static void offer(tuning *state, const ost_partition *partition, bool fits, double cost)
{
    ost_tuned *best = state->best;
    if (fits == best->fits ? cost >= best->cost : best->fits)
        return;
    best->config = state->config;
    best->fits = fits;
    best->cost = cost;
    best->partition.stages = partition->stages;
    for (int32_t stage = 0; stage < partition->stages; stage++)
        best->partition.layers[stage] = partition->layers[stage];
}

static bool may_be_uneven(const tuning *state)
{
    return state->tuner->allows_uneven && state->config.interleave == 1 && state->config.pp > 1;
}

static void limit_stages_to(tuning *state, double bytes)
{
    ost_partitioner *partitioner = &state->partitioner;
    for (int32_t stage = 0; stage < partitioner->stages; stage++)
        partitioner->most[stage] =
            ost_linear_max_layers(state->bytes[stage], bytes, partitioner->layers);
}

/* Offers the best uneven partition, if it beats the best result so far. `fits` says whether it
 * would fit. */
static void offer_best_partition(tuning *state, ost_stage_cost cost, bool fits)
{
    const double bound = state->best->fits == fits ? state->best->cost : INFINITY;
    const double found = ost_partitioner_find(&state->partitioner, cost, bound, &state->uneven);
    if (found < bound)
        offer(state, &state->uneven, fits, found);
}

static bool cannot_win(const tuning *state, double least_seconds)
{
    return state->best->fits && least_seconds >= state->best->cost;
}

/* Whether that many bytes per layer rule the configuration out, for any partition. */
static bool is_too_large(const tuning *state, double least_per_layer)
{
    const int32_t stages = state->config.pp;
    const int32_t fullest = (state->problem->model.layers + stages - 1) / stages;
    const double least = fullest * least_per_layer;
    return least > ost_problem_capacity(state->problem) &&
           (state->best->fits || least >= state->best->cost);
}

/* Fills in `bytes`. If no partition fits, offers the smallest instead and returns false. */
static bool check_memory(tuning *state)
{
    const ost_config *config = &state->config;
    const double capacity = ost_problem_capacity(state->problem);
    for (int32_t stage = 0; stage < config->pp; stage++)
        state->bytes[stage] = ost_memory_by_layers(state->problem, config, &state->compute, stage);
    const ost_stage_cost bytes = ost_stage_cost_by_lines(state->bytes);
    const double even = ost_partition_cost(&state->even, bytes, NULL);
    state->even_fits = even <= capacity;
    if (state->even_fits)
        return true;
    offer(state, &state->even, false, even);
    if (!may_be_uneven(state))
        return false;
    limit_stages_to(state, capacity);
    if (ost_partitioner_has_room(&state->partitioner))
        return true;
    if (!state->best->fits) {
        limit_stages_to(state, state->best->cost);
        offer_best_partition(state, bytes, false);
    }
    return false;
}

static void try_partitions(tuning *state, const ost_timing *timing)
{
    const ost_stage_cost seconds = ost_timing_cost(timing);
    if (state->even_fits)
        offer(state, &state->even, true, ost_partition_cost(&state->even, seconds, NULL));
    if (!may_be_uneven(state))
        return;
    limit_stages_to(state, ost_problem_capacity(state->problem));
    int32_t *most = state->partitioner.most;
    for (int32_t stage = 0; state->best->fits && stage < state->config.pp; stage++)
        most[stage] = ost_linear_max_layers(ost_timing_stage_bound(timing, stage),
                                            state->best->cost, most[stage]);
    offer_best_partition(state, seconds, true);
}

/* Whether an earlier order places the ranks alike, as they differ only in axes of degree 1. */
static bool repeats_an_order(const ost_config *config, int32_t order)
{
    const int32_t degrees[] = {[OST_PP] = config->pp, [OST_DP] = config->dp, [OST_MP] = config->mp};
    int32_t keys[OST_PLAN_ORDERS] = {0};
    for (int32_t each = 0; each <= order; each++)
        for (int32_t k = 0; k < OST_PLAN_AXES; k++)
            if (degrees[ost_plan_orders[each][k]] > 1)
                keys[each] = 4 * keys[each] + (int32_t)ost_plan_orders[each][k] + 1;
    for (int32_t each = 0; each < order; each++)
        if (keys[each] == keys[order])
            return true;
    return false;
}

static void try_orders(tuning *state, const ost_comm_cost comm[OST_PLAN_ORDERS])
{
    ost_config *config = &state->config;
    bool has_checked_memory = false;
    const ost_linear last =
        ost_memory_by_layers(state->problem, config, &state->compute, config->pp - 1);
    if (is_too_large(state, last.per_layer))
        return;
    for (config->order = 0; config->order < OST_PLAN_ORDERS; config->order++) {
        if (!comm[config->order].mp.members)
            continue;
        const ost_timing timing =
            ost_timing_of(state->problem, config, &state->compute, &comm[config->order]);
        if (cannot_win(state, ost_timing_lower_bound(&timing, state->problem->model.layers)))
            continue;
        if (!has_checked_memory && !check_memory(state))
            return;
        has_checked_memory = true;
        try_partitions(state, &timing);
    }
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
    for (int32_t k = 0; k < state->interleaves.count; k++) {
        config->interleave = state->interleaves.values[k];
        const ost_violation violation = ost_config_interleave_violation(state->problem, config);
        if (!is_impossible(state->tuner, config, violation) &&
            !cannot_win(state, ost_timing_compute_bound(state->problem, config, &state->compute)) &&
            !is_too_large(state, state->compute.layer.activation_bytes))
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

/* An order that is not to be tried is marked by costs with no members. */
static void fill_comm_costs(tuning *state)
{
    ost_config *config = &state->config;
    const int32_t fixed = state->tuner->fixed.order;
    for (int32_t order = 0; order < OST_PLAN_ORDERS; order++) {
        const bool is_tried = fixed == OST_FREE ? !repeats_an_order(config, order) : fixed == order;
        config->order = order;
        for (int32_t k = 0; k < state->shardings.count; k++) {
            config->sharding = state->shardings.values[k];
            state->comm[k][order] = is_tried && config->dp % config->sharding == 0
                                        ? ost_comm_cost_of(state->problem, config)
                                        : (ost_comm_cost){0};
        }
    }
}

static void try_everything(tuning *state)
{
    const ost_problem *problem = state->problem;
    const ost_config *fixed = &state->tuner->fixed;
    ost_config *config = &state->config;
    const int32_t layers = problem->model.layers;
    ost_options_dividing(&state->micro_batches, problem->global_batch / config->dp,
                         fixed->micro_batch);
    ost_options_dividing(&state->interleaves, layers / config->pp, fixed->interleave);
    ost_options_dividing(&state->shardings, config->dp,
                         fixed->sharding == OST_SHARD_ALL_OF_DP ? config->dp : fixed->sharding);
    ost_partition_evenly(&state->even, layers, config->pp);
    state->partitioner.layers = layers;
    state->partitioner.stages = config->pp;
    fill_comm_costs(state);
    for (config->recompute = 0; config->recompute < OST_RECOMPUTE_KINDS; config->recompute++)
        for (config->sequence_parallel = 0; config->sequence_parallel <= 1;
             config->sequence_parallel++)
            if (allows(fixed->recompute, config->recompute) &&
                allows(fixed->sequence_parallel, config->sequence_parallel))
                try_micro_batches(state);
}

ost_status ost_tune(ost_tuner *tuner, const ost_config *degrees, ost_tuned *best, ost_error *error)
{
    best->fits = false;
    best->cost = INFINITY;
    if (is_impossible(tuner, degrees, ost_config_degrees_violation(tuner->problem, degrees)))
        return OST_OK;
    tuning *state = malloc(sizeof *state);
    if (!state)
        return ost_fail_memory(error);
    state->tuner = tuner;
    state->problem = tuner->problem;
    state->best = best;
    state->config = *degrees;
    try_everything(state);
    free(state);
    return OST_OK;
}
