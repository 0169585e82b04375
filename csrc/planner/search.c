/* Enumerates the degrees of dp, cp, mp and pp, or hill-climbs among them. */
#include "planner/search.h"

#include <stdlib.h>

typedef struct {
    ost_config degrees;
    bool is_tried, fits;
    double cost;
} candidate;

typedef struct {
    ost_tuner *tuner;
    ost_listener *listener;
    candidate *candidates; /* most dp first, then least pp, then least cp */
    int32_t count;
    bool found_any;
} search;

static ost_status check_fixed_degrees(const ost_tuner *tuner, ost_error *error)
{
    const int32_t devices = tuner->problem->cluster.devices;
    const int32_t fixed[] = {tuner->fixed.dp, tuner->fixed.cp, tuner->fixed.mp, tuner->fixed.pp};
    const char *const names[] = {"dp", "cp", "mp", "pp"};
    char axes[24] = "", degrees[48] = "";
    double product = 1;
    size_t given = 0;
    for (size_t k = 0; k < OST_LENGTH(fixed); k++) {
        given += fixed[k] != OST_FREE;
        if (fixed[k] == OST_FREE || fixed[k] == 1)
            continue;
        ost_text_append(axes, sizeof axes, "%s%s", product > 1 ? " x " : "", names[k]);
        ost_text_append(degrees, sizeof degrees, "%s%d", product > 1 ? " x " : "", fixed[k]);
        product *= fixed[k];
    }
    if (given == OST_LENGTH(fixed) && product != devices)
        return ost_config_refuse(tuner->problem, &tuner->fixed, OST_VIOLATION_DEVICES, error);
    if (product > devices || devices % (int32_t)product)
        return ost_fail(error, OST_ERR_STRATEGY, "devices (%d) is not divisible by %s (%s)",
                        devices, axes, degrees);
    return OST_OK;
}

/* Unless it is given, cp leaves each rank enough of a sequence to keep its kernels busy. */
static bool tries_cp(const ost_tuner *tuner, int32_t cp)
{
    enum { FEWEST_TOKENS = 1024 };
    const ost_model *model = &tuner->problem->model;
    return tuner->fixed.cp != OST_FREE || cp == 1 ||
           (model->flash_attention && model->seq_len % (2 * cp) == 0 &&
            model->seq_len / cp >= FEWEST_TOKENS);
}

static ost_status list_cps(search *state, int32_t dp, int32_t pp, ost_error *error)
{
    const ost_config *fixed = &state->tuner->fixed;
    const int32_t rest = state->tuner->problem->cluster.devices / dp / pp;
    ost_options cps;
    ost_options_dividing(&cps, rest, fixed->cp);
    candidate *grown =
        realloc(state->candidates, (size_t)(state->count + cps.count) * sizeof *grown);
    if (!grown)
        return ost_fail_memory(error);
    state->candidates = grown;
    for (int32_t k = 0; k < cps.count; k++) {
        const int32_t cp = cps.values[k], mp = rest / cp;
        if (rest % cp == 0 && (fixed->mp == OST_FREE || fixed->mp == mp) &&
            tries_cp(state->tuner, cp))
            grown[state->count++] =
                (candidate){.degrees = {.dp = dp, .cp = cp, .mp = mp, .pp = pp}};
    }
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
        for (int32_t k = 0; k < pps.count; k++)
            if (devices / dp % pps.values[k] == 0)
                OST_TRY(list_cps(state, dp, pps.values[k], error));
    }
    return OST_OK;
}

/* The choices of ep and of etp. They add up, as bounds rule out most of their pairs at once. */
static double count_expert_layouts(const ost_tuner *tuner)
{
    const ost_problem *problem = tuner->problem;
    if (!problem->model.experts)
        return 1;
    ost_options divisors;
    ost_options_dividing(&divisors, problem->cluster.devices, OST_FREE);
    int32_t eps = 0, etps = 0;
    for (int32_t k = 0; k < divisors.count; k++) {
        const int32_t degree = divisors.values[k];
        eps += problem->model.experts % degree == 0;
        etps += problem->model.expert_hidden % degree == 0 &&
                !ost_crosses_hosts(&problem->cluster, degree, 1);
    }
    return (tuner->fixed.ep == OST_FREE ? eps : 1) + (tuner->fixed.etp == OST_FREE ? etps - 1 : 0);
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
        ost_options_dividing(&shardings, ost_config_replicas(degrees), fixed->sharding);
        effort += (double)micro_batches.count * shardings.count;
    }
    effort *= count_expert_layouts(state->tuner);
    const double billions = effort * problem->model.layers * problem->model.layers / 1e9;
    if (billions <= MOST_BILLIONS)
        return OST_OK;
    return ost_fail(error, OST_ERR_VALUE,
                    "there are too many plans to search: layouts x micro-batches x shardings x "
                    "layers squared is %.0f billion, and the limit %d billion. Give micro_batch, "
                    "sharding or a degree",
                    ceil(billions), MOST_BILLIONS);
}

/* Looks for what is better than `fits` and `cost`. */
static ost_status tune(search *state, candidate *each, bool fits, double cost, ost_error *error)
{
    ost_tuned tuned;
    tuned.fits = fits;
    tuned.cost = cost;
    OST_TRY(ost_tune(state->tuner, &each->degrees, &tuned, error));
    const bool is_found = tuned.fits != fits || tuned.cost < cost;
    each->is_tried = true;
    each->fits = is_found && tuned.fits;
    each->cost = tuned.cost;
    state->found_any |= is_found;
    return state->listener->on_result(state->listener, is_found ? &tuned : NULL, error);
}

static ost_status try_once(search *state, candidate *each, ost_error *error)
{
    return each->is_tried ? OST_OK : tune(state, each, false, INFINITY, error);
}

static ost_status try_all(search *state, ost_error *error)
{
    for (int32_t k = 0; k < state->count; k++)
        OST_TRY(tune(state, &state->candidates[k], true, INFINITY, error));
    if (state->found_any)
        return OST_OK;
    double smallest = INFINITY;
    for (int32_t k = 0; k < state->count; k++) {
        OST_TRY(tune(state, &state->candidates[k], false, smallest, error));
        smallest = state->candidates[k].cost;
    }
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

/* Whether one prime factor passes from one axis to another. The other axes keep their degrees. */
static bool is_neighbour(const ost_config *from, const ost_config *to)
{
    const int32_t before[] = {from->dp, from->cp, from->mp, from->pp};
    const int32_t after[] = {to->dp, to->cp, to->mp, to->pp};
    size_t changed = 0, last = 0;
    for (size_t k = 0; k < OST_LENGTH(before); k++) {
        changed += before[k] != after[k];
        last = before[k] != after[k] ? k : last;
    }
    return changed == 2 && differ_by_a_prime(before[last], after[last]);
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
    const int32_t devices = problem->cluster.devices;
    if (!tuner->violation)
        return ost_fail(error, OST_ERR_STRATEGY,
                        "no layout of %d devices has the given degrees and keeps mp inside a "
                        "host. Give all of dp, cp, mp and pp",
                        devices);
    const ost_status status = ost_config_refuse(problem, nearest, tuner->violation, error);
    char cp[24] = "";
    if (nearest->cp > 1)
        ost_text_append(cp, sizeof cp, " cp=%d", nearest->cp);
    ost_error_prepend(error, "no layout of %d devices is possible; with dp=%d%s mp=%d pp=%d, ",
                      devices, nearest->dp, cp, nearest->mp, nearest->pp);
    if (tuner->violation == OST_VIOLATION_LAYERS || tuner->violation == OST_VIOLATION_BATCH)
        ost_error_append(
            error,
            ". dp must divide global_batch (%d), and mp both kv_heads (%d) and ffn_hidden (%d)",
            problem->global_batch, problem->model.kv_heads, problem->model.ffn_hidden);
    if (tuner->has_skipped_mp)
        ost_error_append(error, ". mp crosses hosts only if you give it");
    return status;
}

static ost_status run(ost_status (*method)(search *, ost_error *), ost_tuner *tuner,
                      ost_listener *listener, ost_error *error)
{
    ost_config *fixed = &tuner->fixed;
    if (fixed->dp != OST_FREE && fixed->mp != OST_FREE && fixed->pp != OST_FREE &&
        fixed->cp == OST_FREE)
        fixed->cp = 1;
    OST_TRY(check_fixed_degrees(tuner, error));
    search state = {.tuner = tuner, .listener = listener};
    ost_status status = list_degrees(&state, error);
    if (status == OST_OK)
        status = check_effort(&state, error);
    if (status == OST_OK && state.count)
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
