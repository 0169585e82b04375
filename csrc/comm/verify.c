#include "comm/verify.h"

#include <inttypes.h>
#include <stdlib.h>

#include "comm/device_comparison.h"
#include "comm/drive.h"
#include "comm/failure.h"
#include "comm/unhandled.h"
#include "op/blame.h"

/* A growing array. Its items are NULL once memory has been short. */
typedef struct {
    char *items;
    size_t width, count, capacity;
} list;

static list list_of(size_t width)
{
    return (list){.items = malloc(width), .width = width, .capacity = 1};
}

static void append(list *to, const void *item)
{
    if (to->items && to->count == to->capacity) {
        char *grown = realloc(to->items, (to->capacity *= 2) * to->width);
        if (!grown)
            free(to->items);
        to->items = grown;
    }
    if (to->items)
        memcpy(to->items + to->count++ * to->width, item, to->width);
}

typedef struct {
    void (*visit)(ost_lane *lane, void *context);
    void *context;
} lane_visitor;

/* A visitor that fails the communicator thereby ends its lanes' histories. */
static void visit_lanes_of(ost_comm *comm, void *context)
{
    const lane_visitor *visitor = context;
    for (ost_link *link = comm->links; link; link = link->next)
        for (size_t i = 0; i < OST_LENGTH(link->lanes); i++)
            if (ost_comparison_history(&link->lanes[i]))
                visitor->visit(&link->lanes[i], visitor->context);
}

static bool visit_lanes(ost_job *job, void (*visit)(ost_lane *, void *), void *context)
{
    return ost_comms_visit(job, visit_lanes_of, &(lane_visitor){visit, context});
}

typedef struct {
    list summaries;
    bool only_blocking;
} summarising;

static void add_summary(ost_lane *lane, void *context)
{
    summarising *state = context;
    const ost_lane_summary summary = ost_lane_summarise(lane, state->only_blocking);
    append(&state->summaries, &summary);
}

ost_lane_summary *ost_verify_summarise(ost_job *job, bool only_blocking, size_t *count)
{
    summarising state = {list_of(sizeof(ost_lane_summary)), only_blocking};
    /* The closed ones first, so that a lane which another thread closes is not listed twice. */
    pthread_mutex_lock(&job->lock);
    for (const ost_closed_lane *each = job->closed_lanes; each; each = each->next)
        append(&state.summaries, &each->summary);
    pthread_mutex_unlock(&job->lock);
    if (!visit_lanes(job, add_summary, &state)) {
        free(state.summaries.items);
        return NULL;
    }
    *count = state.summaries.count;
    return (ost_lane_summary *)state.summaries.items;
}

/* All members' summaries of one lane. */
typedef struct {
    const ost_lane_summary *members; /* NULL if some member takes no part */
    int32_t size;
    const ost_lane_summary *behind, *ahead; /* with the least calls; with the most that are due */
    bool all_closed, lacks_calls;
    ost_agreement agreement;
} lane_totals;

static lane_totals add_up(const ost_lane_summary *first, const ost_lane_summary *end)
{
    if (first == end || end - first < first->size || first[first->size - 1].key != first->key)
        return (lane_totals){0};
    lane_totals totals = {first, first->size, first, first, .all_closed = true};
    ost_digest sum = {0};
    bool have_equal_counts = true;
    for (const ost_lane_summary *each = first; each < first + first->size; each++) {
        ost_digest_add(&sum, each->total);
        have_equal_counts &= each->count == first->count;
        totals.behind = each->count < totals.behind->count ? each : totals.behind;
        totals.ahead = each->due > totals.ahead->due ? each : totals.ahead;
        totals.all_closed &= each->is_closed != 0;
    }
    totals.lacks_calls = totals.behind->is_idle && totals.behind->count < totals.ahead->due;
    totals.agreement = totals.lacks_calls  ? OST_CALLS_DIFFER
                       : have_equal_counts ? ost_digest_agreement(sum)
                                           : OST_CALLS_MAY_DIFFER;
    return totals;
}

static lane_totals find_totals(const ost_lane_summary *all, size_t count, uint64_t key)
{
    size_t low = 0, high = count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (all[middle].key < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low < count && all[low].key == key ? add_up(all + low, all + count) : (lane_totals){0};
}

static int compare_summaries(const void *one, const void *other)
{
    const ost_lane_summary *a = one, *b = other;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

bool ost_verify_is_inconclusive(ost_lane_summary *all, size_t count)
{
    qsort(all, count, sizeof *all, compare_summaries);
    for (size_t i = 0; i < count; i++)
        if ((i == 0 || all[i].key != all[i - 1].key) &&
            add_up(all + i, all + count).agreement != OST_CALLS_AGREE)
            return true;
    return false;
}

typedef struct {
    const ost_lane_summary *all;
    size_t count;
    list own;
    const ost_lane_excerpt *excerpts;
    size_t excerpt_count;
} verification;

static void add_excerpt(ost_lane *lane, void *context)
{
    verification *state = context;
    ost_lane_excerpt added = {.key = ost_comparison_key(lane)};
    const lane_totals totals = find_totals(state->all, state->count, added.key);
    if (totals.agreement == OST_CALLS_AGREE)
        return;
    ost_history_read(ost_comparison_history(lane), totals.behind->count,
                     lane->link->comm->job->settings.rank, lane == &lane->link->lanes[1],
                     &added.excerpt);
    append(&state->own, &added);
}

ost_lane_excerpt *ost_verify_excerpts(ost_job *job, const ost_lane_summary *all, size_t count,
                                      size_t *excerpt_count)
{
    verification state = {.all = all, .count = count, .own = list_of(sizeof(ost_lane_excerpt))};
    pthread_mutex_lock(&job->lock);
    for (const ost_closed_lane *each = job->closed_lanes; each; each = each->next)
        if (find_totals(all, count, each->summary.key).agreement != OST_CALLS_AGREE)
            append(&state.own, &(ost_lane_excerpt){each->summary.key, each->excerpt});
    pthread_mutex_unlock(&job->lock);
    if (!visit_lanes(job, add_excerpt, &state)) {
        free(state.own.items);
        return NULL;
    }
    *excerpt_count = state.own.count;
    return (ost_lane_excerpt *)state.own.items;
}

static ost_status compare_excerpts(const verification *state, const lane_totals *totals,
                                   ost_error *cause)
{
    list found = list_of(sizeof(ost_excerpt));
    for (size_t i = 0; i < state->excerpt_count; i++)
        if (state->excerpts[i].key == totals->members->key &&
            ost_excerpt_is_valid(&state->excerpts[i].excerpt))
            append(&found, &state->excerpts[i].excerpt);
    const ost_status status =
        found.items && found.count == (size_t)totals->size
            ? ost_excerpts_compare((ost_excerpt *)found.items, totals->size, cause)
            : OST_OK;
    free(found.items);
    return status == OST_ERR_MISMATCH ? status : OST_OK;
}

static ost_vote count_of(const void *context, int32_t member)
{
    const ost_lane_summary *summary = &((const lane_totals *)context)->members[member];
    return (ost_vote){summary->rank, summary->count};
}

static ost_status check_lane(const verification *state, const lane_totals *totals, ost_error *cause)
{
    if (totals->agreement == OST_CALLS_AGREE)
        return OST_OK;
    OST_TRY(compare_excerpts(state, totals, cause));
    if (totals->agreement == OST_CALLS_MAY_DIFFER)
        return OST_OK;
    if (totals->lacks_calls) {
        ost_error_set(cause, OST_ERR_MISMATCH,
                      "the members disagree on the number of calls with CUDA tensors: rank %d has "
                      "made %" PRIu64 ", but rank %d only %" PRIu64,
                      totals->ahead->rank, totals->ahead->count, totals->behind->rank,
                      totals->behind->count);
        ost_blame_minority(totals->size, count_of, totals, cause);
        return OST_ERR_MISMATCH;
    }
    ost_error_set(cause, OST_ERR_MISMATCH,
                  "the members disagree on a call with CUDA tensors, and check=True would say how");
    for (int32_t member = 0; member < totals->size; member++)
        ost_error_blame(cause, totals->members[member].rank);
    return OST_ERR_MISMATCH;
}

static void check_open_lane(ost_lane *lane, void *context)
{
    const verification *state = context;
    const lane_totals totals = find_totals(state->all, state->count, ost_comparison_key(lane));
    ost_error cause;
    /* A member that has found it already knows more, and has sent no excerpt. */
    if (check_lane(state, &totals, &cause) == OST_OK ||
        ost_failure_check_remote_any(lane->link->comm, lane->link, NULL))
        return;
    cause.is_late = true;
    ost_failure_declare(lane->link->comm, NULL, &cause);
}

/* A closed lane is kept, and checked again, until all its members have closed it. */
static void check_closed_lanes(ost_job *job, const verification *state)
{
    pthread_mutex_lock(&job->lock);
    for (ost_closed_lane **place = &job->closed_lanes, *each; (each = *place);) {
        const lane_totals totals = find_totals(state->all, state->count, each->summary.key);
        ost_error cause;
        const bool differs = check_lane(state, &totals, &cause) != OST_OK;
        if (differs) {
            ost_error_prepend(&cause, "closed group %s, rank %d: ", each->members,
                              job->settings.rank);
            ost_unhandled_add(&cause, (ost_unhandled_kind){.group = each->group,
                                                           .fails_exit = true,
                                                           .refuses_saves = true,
                                                           .taints_device = true});
        }
        if (differs || totals.all_closed) {
            *place = each->next;
            free(each);
        } else {
            place = &each->next;
        }
    }
    pthread_mutex_unlock(&job->lock);
}

ost_status ost_verify_compare(ost_job *job, const ost_lane_summary *all, size_t count,
                              const ost_lane_excerpt *excerpts, size_t excerpt_count,
                              ost_error *error)
{
    verification state = {
        .all = all, .count = count, .excerpts = excerpts, .excerpt_count = excerpt_count};
    if (!visit_lanes(job, check_open_lane, &state))
        return ost_fail_memory(error);
    check_closed_lanes(job, &state);
    return OST_OK;
}

typedef struct {
    ost_job *job;
    uint64_t last; /* the ordinal of the last request to wait for */
    bool is_pending, has_memory;
} draining;

static void drive_comm(ost_comm *comm, void *context)
{
    draining *state = context;
    ost_error cause;
    if (ost_comparison_inspect_all(comm, &cause) != OST_OK)
        ost_failure_declare(comm, NULL, &cause);
    ost_links_drive(comm);
    for (const ost_link *link = comm->links; link; link = link->next)
        for (size_t i = 0; i < OST_LENGTH(link->lanes); i++) {
            const ost_request *oldest = link->lanes[i].head;
            state->is_pending |= oldest && (!oldest->number || oldest->ordinal <= state->last);
        }
}

static bool has_drained(void *context)
{
    draining *state = context;
    state->is_pending = false;
    state->has_memory = ost_comms_visit(state->job, drive_comm, state);
    return !state->is_pending || !state->has_memory;
}

ost_status ost_verify_pending(ost_job *job, ost_waiter *waiter, ost_error *error)
{
    if (!job->record)
        return OST_OK;
    draining state = {.job = job, .last = job->record->posted};
    if (!waiter)
        has_drained(&state);
    else if (!ost_waiter_poll(waiter, has_drained, &state))
        return ost_fail(error, OST_ERR_INTERRUPTED, "the wait was interrupted");
    return state.has_memory ? OST_OK : ost_fail_memory(error);
}
