/* Enumerates the degrees of dp, mp and pp, or hill-climbs among them. */
#include "planner/search.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    ost_config degrees;
    bool is_tried, fits;
    double cost;
} candidate;

typedef struct {
    ost_tuner *tuner;
    ost_listener *listener;
    candidate *candidates; /* most dp first, then least pp */
    int32_t count;
    bool found_any;
} search;

static ost_status check_fixed_degrees(const ost_tuner *tuner, ost_error *error)
{
    const int32_t devices = tuner->problem->cluster.devices;
    const int32_t fixed[] = {tuner->fixed.dp, tuner->fixed.mp, tuner->fixed.pp};
    const char *const names[] = {"dp", "mp", "pp"};
    char axes[16] = "", degrees[40] = "";
    int64_t product = 1;
    size_t given = 0;
    for (size_t k = 0; k < OST_LENGTH(fixed); k++) {
        if (fixed[k] == OST_FREE)
            continue;
        ost_text_append(axes, sizeof axes, "%s%s", given ? " x " : "", names[k]);
        ost_text_append(degrees, sizeof degrees, "%s%d", given ? " x " : "", fixed[k]);
        product *= fixed[k];
        given++;
    }
    if (given == OST_LENGTH(fixed) && product != devices)
        return ost_config_refuse(tuner->problem, &tuner->fixed, OST_VIOLATION_DEVICES, error);
    if (devices % product)
        return ost_fail(error, OST_ERR_STRATEGY, "devices (%d) is not divisible by %s (%s)",
                        devices, axes, degrees);
    return OST_OK;
}

static ost_status list_degrees(search *state, ost_error *error)
{
    const ost_config *fixed = &state->tuner->fixed;
    const int32_t devices = state->tuner->problem->cluster.devices;
    ost_options dps, pps;
    ost_options_dividing(&dps, devices, fixed->dp);
    for (int32_t i = dps.count - 1; i >= 0; i--) {
        const int32_t dp = dps.values[i];
        ost_options_dividing(&pps, devices / dp, fixed->pp);
        candidate *grown =
            realloc(state->candidates, (size_t)(state->count + pps.count) * sizeof *grown);
        if (!grown)
            return ost_fail_memory(error);
        state->candidates = grown;
        for (int32_t k = 0; k < pps.count; k++) {
            const int32_t pp = pps.values[k], mp = devices / dp / pp;
            if (devices / dp % pp == 0 && (fixed->mp == OST_FREE || fixed->mp == mp))
                grown[state->count++] = (candidate){.degrees = {.dp = dp, .mp = mp, .pp = pp}};
        }
    }
    return OST_OK;
}

/* Only sizes with hundreds of divisors come near this limit, at which a search takes some
 * seconds. */
static ost_status check_effort(const search *state, ost_error *error)
{
    enum { MOST_BILLIONS = 20 };
    const ost_problem *problem = state->tuner->problem;
    const ost_config *fixed = &state->tuner->fixed;
    ost_options micro_batches, shardings;
    double effort = 0;
    for (int32_t k = 0; k < state->count; k++) {
        const ost_config *degrees = &state->candidates[k].degrees;
        if (ost_config_degrees_violation(problem, degrees))
            continue;
        ost_options_dividing(&micro_batches, problem->global_batch / degrees->dp,
                             fixed->micro_batch);
        ost_options_dividing(&shardings, degrees->dp, fixed->sharding);
        effort += (double)micro_batches.count * shardings.count;
    }
    const double billions = effort * problem->model.layers * problem->model.layers / 1e9;
    if (billions <= MOST_BILLIONS)
        return OST_OK;
    return ost_fail(error, OST_ERR_VALUE,
                    "there are too many plans to search: layouts x micro-batches x shardings x "
                    "layers squared is %.0f billion, and the limit %d billion. Give micro_batch, "
                    "sharding or a degree",
                    ceil(billions), MOST_BILLIONS);
}

static ost_status try_once(search *state, candidate *each, ost_error *error)
{
    if (each->is_tried)
        return OST_OK;
    ost_tuned tuned;
    OST_TRY(ost_tune(state->tuner, &each->degrees, &tuned, error));
    each->is_tried = true;
    each->fits = tuned.fits;
    each->cost = tuned.cost;
    if (isinf(tuned.cost))
        return OST_OK;
    state->found_any = true;
    return state->listener->on_result(state->listener, &tuned, error);
}

static ost_status try_all(search *state, ost_error *error)
{
    for (int32_t k = 0; k < state->count; k++)
        OST_TRY(try_once(state, &state->candidates[k], error));
    return OST_OK;
}

static bool differ_by_a_prime(int32_t a, int32_t b)
{
    const int32_t low = a < b ? a : b, high = a < b ? b : a;
    if (high % low)
        return false;
    ost_options divisors;
    ost_options_dividing(&divisors, high / low, OST_FREE);
    return divisors.count == 2;
}

/* Whether one prime factor passes from one axis to another. The third axis keeps its degree. */
static bool is_neighbour(const ost_config *from, const ost_config *to)
{
    if (from->dp == to->dp)
        return differ_by_a_prime(from->mp, to->mp);
    return (from->mp == to->mp || from->pp == to->pp) && differ_by_a_prime(from->dp, to->dp);
}

/* Hill-climbs from the first possible candidate, or from the last. */
static ost_status climb(search *state, bool from_last, ost_error *error)
{
    candidate *best = NULL;
    for (int32_t k = 0; k < state->count && (!best || isinf(best->cost)); k++) {
        best = &state->candidates[from_last ? state->count - 1 - k : k];
        OST_TRY(try_once(state, best, error));
    }
    for (const candidate *here = NULL; here != best;) {
        here = best;
        for (int32_t k = 0; k < state->count; k++) {
            candidate *next = &state->candidates[k];
            if (!is_neighbour(&here->degrees, &next->degrees))
                continue;
            OST_TRY(try_once(state, next, error));
            if (next->fits == best->fits ? next->cost < best->cost : next->fits)
                best = next;
        }
    }
    return OST_OK;
}

/* Sharding without a pipeline, and a deep pipeline, are often separate local optima. */
static ost_status climb_from_both_ends(search *state, ost_error *error)
{
    OST_TRY(climb(state, false, error));
    return climb(state, true, error);
}

static ost_status refuse_all(const ost_tuner *tuner, ost_error *error)
{
    const ost_config *nearest = &tuner->nearest;
    const ost_problem *problem = tuner->problem;
    const ost_status status = ost_config_refuse(problem, nearest, tuner->violation, error);
    ost_error_prepend(error, "no layout of %d devices is possible; with dp=%d mp=%d pp=%d, ",
                      problem->cluster.devices, nearest->dp, nearest->mp, nearest->pp);
    if (tuner->violation == OST_VIOLATION_LAYERS || tuner->violation == OST_VIOLATION_BATCH)
        ost_error_append(
            error,
            ". dp must divide global_batch (%d), and mp both kv_heads (%d) and ffn_hidden (%d)",
            problem->global_batch, problem->model.kv_heads, problem->model.ffn_hidden);
    return status;
}

static ost_status run(ost_status (*method)(search *, ost_error *), ost_tuner *tuner,
                      ost_listener *listener, ost_error *error)
{
    OST_TRY(check_fixed_degrees(tuner, error));
    search state = {.tuner = tuner, .listener = listener};
    ost_status status = list_degrees(&state, error);
    if (status == OST_OK)
        status = check_effort(&state, error);
    if (status == OST_OK)
        status = method(&state, error);
    free(state.candidates);
    return status == OST_OK && !state.found_any ? refuse_all(tuner, error) : status;
}

ost_status ost_search_exactly(ost_tuner *tuner, ost_listener *listener, ost_error *error)
{
    return run(try_all, tuner, listener, error);
}

ost_status ost_search_greedily(ost_tuner *tuner, ost_listener *listener, ost_error *error)
{
    return run(climb_from_both_ends, tuner, listener, error);
}
