/* Options are tried simplest first, and only a strictly better one replaces the best so far.
 * Branches are left out only where a lower bound shows that they hold nothing better. */
#include "planner/tuning.h"

#include <math.h>
#include <stdlib.h>

#include "planner/footprint.h"
#include "planner/timing.h"

typedef struct {
    ost_tuner *tuner;
    const ost_problem *problem;
    ost_tuned *best;
    ost_options micro_batches, interleaves, shardings;
    ost_wires wires[OST_MAX_OPTIONS][OST_PLAN_ORDERS]; /* by sharding */
    /* The choice in hand. */
    ost_choice choice;
    ost_work work;
    ost_cut even, uneven;
    ost_order_queue bytes[OST_PLAN_MAX_LAYERS];
    bool even_fits;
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

static bool is_impossible(ost_tuner *tuner, const ost_choice *choice, ost_fault fault)
{
    if (fault > tuner->fault) {
        tuner->fault = fault;
        tuner->at_fault = *choice;
    }
    return fault != OST_FAULT_NONE;
}

static void offer(tuning *state, const ost_cut *cut, bool fits, double cost)
{
    ost_tuned *best = state->best;
    if (fits == best->fits ? cost >= best->cost : best->fits)
        return;
    best->choice = state->choice;
    best->fits = fits;
    best->cost = cost;
    best->cut.stages = cut->stages;
    for (int32_t stage = 0; stage < cut->stages; stage++)
        best->cut.layers[stage] = cut->layers[stage];
}

static bool may_cut_unevenly(const tuning *state)
{
    return state->tuner->cuts_unevenly && state->choice.interleave == 1 && state->choice.pp > 1;
}

static void limit_stages_to(tuning *state, double bytes)
{
    ost_cutter *cutter = &state->cutter;
    for (int32_t stage = 0; stage < cutter->stages; stage++)
        cutter->most[stage] = ost_line_most_layers(state->bytes[stage], bytes, cutter->layers);
}

/* Only if a cut is better than the best so far, which `fits` or not as this would. */
static void offer_best_cut(tuning *state, ost_stage_cost cost, bool fits)
{
    const double bound = state->best->fits == fits ? state->best->cost : INFINITY;
    const double found = ost_cutter_find(&state->cutter, cost, bound, &state->uneven);
    if (found < bound)
        offer(state, &state->uneven, fits, found);
}

static bool cannot_win(const tuning *state, double least_seconds)
{
    return state->best->fits && least_seconds >= state->best->cost;
}

/* Whether that much for each layer rules a choice out, however the layers are cut. */
static bool is_too_large(const tuning *state, double least_per_layer)
{
    const int32_t stages = state->choice.pp;
    const int32_t fullest = (state->problem->model.layers + stages - 1) / stages;
    const double least = fullest * least_per_layer;
    return least > ost_problem_capacity(state->problem) &&
           (state->best->fits || least >= state->best->cost);
}

/* Fills in `bytes`. If no cut fits, offers the smallest instead and returns false. */
static bool weigh(tuning *state)
{
    const ost_choice *choice = &state->choice;
    const double capacity = ost_problem_capacity(state->problem);
    for (int32_t stage = 0; stage < choice->pp; stage++)
        state->bytes[stage] = ost_footprint_line(state->problem, choice, &state->work, stage);
    const ost_stage_cost bytes = ost_stage_cost_by_lines(state->bytes);
    const double even = ost_cut_cost(&state->even, bytes, NULL);
    state->even_fits = even <= capacity;
    if (state->even_fits)
        return true;
    offer(state, &state->even, false, even);
    if (!may_cut_unevenly(state))
        return false;
    limit_stages_to(state, capacity);
    if (ost_cutter_has_room(&state->cutter))
        return true;
    if (!state->best->fits) {
        limit_stages_to(state, state->best->cost);
        offer_best_cut(state, bytes, false);
    }
    return false;
}

static void try_cuts(tuning *state, const ost_timing *timing)
{
    const ost_stage_cost seconds = ost_timing_cost(timing);
    if (state->even_fits)
        offer(state, &state->even, true, ost_cut_cost(&state->even, seconds, NULL));
    if (!may_cut_unevenly(state))
        return;
    limit_stages_to(state, ost_problem_capacity(state->problem));
    int32_t *most = state->cutter.most;
    for (int32_t stage = 0; state->best->fits && stage < state->choice.pp; stage++)
        most[stage] = ost_line_most_layers(ost_timing_stage_floor(timing, stage), state->best->cost,
                                           most[stage]);
    offer_best_cut(state, seconds, true);
}

/* Whether an earlier order places the ranks alike, as they differ only in axes of degree 1. */
static bool repeats_an_order(const ost_choice *choice, int32_t order)
{
    const int32_t degrees[] = {[OST_PP] = choice->pp, [OST_DP] = choice->dp, [OST_MP] = choice->mp};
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

static void try_orders(tuning *state, const ost_wires wires[OST_PLAN_ORDERS])
{
    ost_choice *choice = &state->choice;
    bool is_weighed = false;
    const ost_order_queue last =
        ost_footprint_line(state->problem, choice, &state->work, choice->pp - 1);
    if (is_too_large(state, last.per_layer))
        return;
    for (choice->order = 0; choice->order < OST_PLAN_ORDERS; choice->order++) {
        if (!wires[choice->order].mp.members)
            continue;
        const ost_timing timing =
            ost_timing_of(state->problem, choice, &state->work, &wires[choice->order]);
        if (cannot_win(state, ost_timing_floor(&timing, state->problem->model.layers)))
            continue;
        if (!is_weighed && !weigh(state))
            return;
        is_weighed = true;
        try_cuts(state, &timing);
    }
}

static void try_shardings(tuning *state)
{
    ost_choice *choice = &state->choice;
    const int32_t fixed = state->tuner->fixed.sharding_stage;
    for (int32_t stage = OST_SHARD_OPTIMIZER; stage <= OST_SHARD_WEIGHTS; stage++) {
        for (int32_t k = 0; allows(fixed, stage) && k < state->shardings.count; k++) {
            choice->sharding = state->shardings.values[k];
            choice->sharding_stage = stage;
            if (!is_impossible(state->tuner, choice, ost_choice_sharding_fault(choice)))
                try_orders(state, state->wires[k]);
        }
    }
}

static void try_interleaves(tuning *state)
{
    ost_choice *choice = &state->choice;
    state->work = ost_work_of(state->problem, choice);
    for (int32_t k = 0; k < state->interleaves.count; k++) {
        choice->interleave = state->interleaves.values[k];
        const ost_fault fault = ost_choice_interleave_fault(state->problem, choice);
        if (!is_impossible(state->tuner, choice, fault) &&
            !cannot_win(state, ost_timing_floor_of_work(state->problem, choice, &state->work)) &&
            !is_too_large(state, state->work.layer.kept_bytes))
            try_shardings(state);
    }
}

static void try_micro_batches(tuning *state)
{
    ost_choice *choice = &state->choice;
    for (int32_t k = 0; k < state->micro_batches.count; k++) {
        choice->micro_batch = state->micro_batches.values[k];
        if (!is_impossible(state->tuner, choice, ost_choice_batch_fault(state->problem, choice)))
            try_interleaves(state);
    }
}

/* Those that are not to be tried are left with no members. */
static void lay_wires(tuning *state)
{
    ost_choice *choice = &state->choice;
    const int32_t fixed = state->tuner->fixed.order;
    for (int32_t order = 0; order < OST_PLAN_ORDERS; order++) {
        const bool is_tried = fixed == OST_FREE ? !repeats_an_order(choice, order) : fixed == order;
        choice->order = order;
        for (int32_t k = 0; k < state->shardings.count; k++) {
            choice->sharding = state->shardings.values[k];
            state->wires[k][order] = is_tried && choice->dp % choice->sharding == 0
                                         ? ost_wires_of(state->problem, choice)
                                         : (ost_wires){0};
        }
    }
}

static void try_everything(tuning *state)
{
    const ost_problem *problem = state->problem;
    const ost_choice *fixed = &state->tuner->fixed;
    ost_choice *choice = &state->choice;
    const int32_t layers = problem->model.layers;
    ost_options_dividing(&state->micro_batches, problem->global_batch / choice->dp,
                         fixed->micro_batch);
    ost_options_dividing(&state->interleaves, layers / choice->pp, fixed->interleave);
    ost_options_dividing(&state->shardings, choice->dp,
                         fixed->sharding == OST_SHARD_ALL_OF_DP ? choice->dp : fixed->sharding);
    ost_cut_evenly(&state->even, layers, choice->pp);
    state->cutter.layers = layers;
    state->cutter.stages = choice->pp;
    lay_wires(state);
    for (choice->recompute = 0; choice->recompute < OST_RECOMPUTE_KINDS; choice->recompute++)
        for (choice->sequence_parallel = 0; choice->sequence_parallel <= 1;
             choice->sequence_parallel++)
            if (allows(fixed->recompute, choice->recompute) &&
                allows(fixed->sequence_parallel, choice->sequence_parallel))
                try_micro_batches(state);
}

ost_status ost_tune(ost_tuner *tuner, const ost_choice *degrees, ost_tuned *best, ost_error *error)
{
    best->fits = false;
    best->cost = INFINITY;
    if (is_impossible(tuner, degrees, ost_choice_degrees_fault(tuner->problem, degrees)))
        return OST_OK;
    tuning *state = malloc(sizeof *state);
    if (!state)
        return ost_fail_memory(error);
    state->tuner = tuner;
    state->problem = tuner->problem;
    state->best = best;
    state->choice = *degrees;
    try_everything(state);
    free(state);
    return OST_OK;
}
