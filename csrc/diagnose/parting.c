#include "diagnose/parting.h"

#include <stdlib.h>

#include "base/hash.h"

enum { WINDOW = 1024, LONGEST = 2 * WINDOW, MOST_ALIGNED = 16, IN_STEP = INT16_MAX };

/* The costs of an alignment. A call that faces another is cheap if each is its member's alone, as
 * in two branches. If not, one call that faces none costs less, but for what it leaves over at the
 * end. A run of differences, as under DDP's join(), costs no more than skipping it would. */
enum { OWN_BRANCHES = 1, UNMATCHED = 2, DIFFERENT = 3, STILL_DIFFERENT = 2, MOST_LEFT_OVER = 3 };

/* A distinct site and signature. */
typedef struct {
    ost_call_key key;
    int32_t first_at[2]; /* in each of the two series, or -1 */
    int32_t partner;     /* the token of the second series that stands for this one, or -1 */
} token;

/* The cheapest alignment of two beginnings. */
typedef struct {
    int32_t cost;
    int16_t parted; /* the index at which it last left the diagonal, or IN_STEP */
    int16_t shift;  /* at its last two calls that are alike */
} path;

typedef struct {
    const ost_call_key *calls[2];
    int32_t counts[2], common;
    int32_t ids[2][LONGEST];
    token tokens[2 * LONGEST];
    path rows[2][LONGEST + 1];
} alignment;

static bool is_same_key(ost_call_key a, ost_call_key b)
{
    return a.site == b.site && a.signature == b.signature;
}

static bool sites_differ(const alignment *both, int32_t i)
{
    const uint64_t a = both->calls[0][i].site, b = both->calls[1][i].site;
    return a && b && a != b;
}

static bool are_own_branches(const alignment *both, int32_t a, int32_t b)
{
    return both->tokens[a].first_at[1] < 0 && both->tokens[b].first_at[0] < 0;
}

static void make_tokens(alignment *both)
{
    int32_t count = 0;
    for (int side = 0; side < 2; side++) {
        for (int32_t i = 0; i < both->counts[side]; i++) {
            int32_t id = 0;
            while (id < count && !is_same_key(both->tokens[id].key, both->calls[side][i]))
                id++;
            if (id == count)
                both->tokens[count++] = (token){both->calls[side][i], {-1, -1}, -1};
            if (both->tokens[id].first_at[side] < 0)
                both->tokens[id].first_at[side] = i;
            both->ids[side][i] = id;
        }
    }
    /* Two branches that first ran together, with calls that agree, are one place in the program. */
    for (int32_t i = 0; i < both->common; i++) {
        token *a = &both->tokens[both->ids[0][i]], *b = &both->tokens[both->ids[1][i]];
        if (are_own_branches(both, both->ids[0][i], both->ids[1][i]) && a->first_at[0] == i &&
            b->first_at[1] == i && a->key.signature == b->key.signature)
            a->partner = both->ids[1][i];
    }
}

static int32_t cost_of(const alignment *both, int32_t i, int32_t j)
{
    const int32_t a = both->ids[0][i], b = both->ids[1][j];
    return a == b || both->tokens[a].partner == b ? 0
           : are_own_branches(both, a, b)         ? OWN_BRANCHES
                                                  : DIFFERENT;
}

static path differ(path before, int32_t cost, int32_t i)
{
    before.cost += cost;
    if (before.parted == IN_STEP)
        before.parted = (int16_t)i;
    return before;
}

static path pair_up(const alignment *both, path before, int32_t i, int32_t j)
{
    const int32_t cost = cost_of(both, i, j);
    if (cost == DIFFERENT) {
        const bool is_in_run = i == j && i > 0 && cost_of(both, i - 1, j - 1) == DIFFERENT;
        return differ(before, is_in_run ? STILL_DIFFERENT : DIFFERENT, i);
    }
    before.cost += cost;
    if (i == j)
        before.parted = IN_STEP;
    if (i == j || cost == 0)
        before.shift = (int16_t)(i - j);
    return before;
}

/* Of two that cost the same, the one that stays in step for longer. */
static path cheaper(path a, path b)
{
    return b.cost < a.cost || (b.cost == a.cost && b.parted > a.parted) ? b : a;
}

static path leave_over(path whole, int32_t calls)
{
    whole.cost += calls * UNMATCHED < MOST_LEFT_OVER ? calls * UNMATCHED : MOST_LEFT_OVER;
    return whole;
}

/* An alignment ends where either series does. */
static path align(alignment *both)
{
    int32_t start = 0;
    while (start < both->common && cost_of(both, start, start) == 0)
        start++;
    const int32_t last_row = both->counts[0], last = both->counts[1];
    path *above = both->rows[0], *row = both->rows[1], best = {.cost = INT32_MAX};
    for (int32_t i = start; i <= last_row; i++) {
        row[start] = i > start ? differ(above[start], UNMATCHED, start) : (path){0, IN_STEP, 0};
        for (int32_t j = start + 1; j <= last; j++) {
            row[j] = differ(row[j - 1], UNMATCHED, i);
            if (i > start)
                row[j] = cheaper(pair_up(both, above[j - 1], i - 1, j - 1),
                                 cheaper(row[j], differ(above[j], UNMATCHED, i - 1)));
        }
        best = cheaper(best, leave_over(row[last], last_row - i));
        path *const done = row;
        row = above;
        above = done;
    }
    for (int32_t j = start; j < last; j++)
        best = cheaper(best, leave_over(above[j], last - j));
    return best;
}

/* The first index at which the two calls at `i` faced each other. */
static int32_t find_first_meeting(const alignment *both, int32_t i)
{
    int32_t first = 0;
    while (both->ids[0][first] != both->ids[0][i] || both->ids[1][first] != both->ids[1][i])
        first++;
    return first;
}

/* Two branches that end in a mismatch were no branches of one place. Returns where they began. */
static int32_t find_failed_branch(const alignment *both, bool has_first_call)
{
    const int32_t last = both->common - 1;
    if (both->calls[0][last].signature == both->calls[1][last].signature)
        return IN_STEP;
    int32_t begin = both->common;
    while (begin > 0 && sites_differ(both, begin - 1))
        begin--;
    int32_t parted = begin;
    while (begin > 0 && parted < last && find_first_meeting(both, parted) < begin)
        parted++;
    return begin > 0 || has_first_call ? parted : IN_STEP;
}

/* Whether the calls before the parting are alike with the shift too. */
static bool fits_earlier(const alignment *both, int32_t parted, int32_t shift)
{
    const int32_t ahead = shift > 0 ? shift : 0, behind = shift > 0 ? 0 : -shift;
    for (int32_t i = 0; i < parted; i++)
        if (i + ahead >= both->counts[0] || i + behind >= both->counts[1] ||
            cost_of(both, i + ahead, i + behind) != 0)
            return false;
    return true;
}

static uint64_t end_of(const ost_call_series *series)
{
    return series->first + series->count;
}

/* Returns the number of the first call that both have, or 0 if they were never apart. */
static uint64_t overlap(alignment *both, const ost_call_series *a, const ost_call_series *b)
{
    const uint64_t end = end_of(a) < end_of(b) ? end_of(a) : end_of(b);
    uint64_t first = a->first > b->first ? a->first : b->first;
    if (first >= end)
        return 0;
    first = end - first > WINDOW ? end - WINDOW : first;
    both->common = (int32_t)(end - first);
    for (int side = 0; side < 2; side++) {
        const ost_call_series *series = side ? b : a;
        const uint64_t count = end_of(series) - first;
        both->calls[side] = series->calls + (first - series->first);
        both->counts[side] = count < LONGEST ? (int32_t)count : LONGEST;
    }
    for (int32_t i = 0; i < both->common; i++)
        if (sites_differ(both, i))
            return first;
    return 0;
}

static bool find_between(alignment *both, uint64_t first, ost_parting *parting)
{
    make_tokens(both);
    path best = align(both);
    if (best.parted >= both->common - 1 && best.shift == 0) {
        const int32_t branch = find_failed_branch(both, first == 1);
        best.parted = (int16_t)(branch < best.parted ? branch : best.parted);
    }
    if (best.parted >= both->common || !sites_differ(both, best.parted))
        return false;
    /* A stray call in every step brings the members back to the same lines now and then. */
    if (best.shift && cost_of(both, best.parted, best.parted) == DIFFERENT)
        best.parted = (int16_t)find_first_meeting(both, best.parted);
    *parting = (ost_parting){.number = first + (uint64_t)best.parted,
                             .may_be_earlier = first > 1 && (best.shift || best.parted == 0) &&
                                               fits_earlier(both, best.parted, best.shift)};
    return true;
}

static uint64_t hash_series(const ost_call_series *series)
{
    uint64_t hash = series->first;
    for (size_t i = 0; i < series->count; i++)
        hash = ost_hash_add(hash, series->calls[i].site ^ series->calls[i].signature);
    return hash;
}

/* If two members have parted, then one of them has parted from the member that came furthest. */
bool ost_parting_find(const ost_call_series *members, size_t size, ost_parting *parting)
{
    alignment *both = malloc(sizeof *both);
    const ost_call_series *furthest = members;
    for (size_t i = 0; i < size; i++)
        if (end_of(&members[i]) > end_of(furthest))
            furthest = &members[i];
    uint64_t aligned[MOST_ALIGNED];
    size_t count = 0;
    bool has_parted = false;
    for (size_t i = 0; both && i < size && count < MOST_ALIGNED; i++) {
        const uint64_t first = overlap(both, furthest, &members[i]);
        if (!first)
            continue;
        size_t same = 0;
        for (aligned[count] = hash_series(&members[i]); aligned[same] != aligned[count];)
            same++;
        if (same < count)
            continue;
        count++;
        ost_parting found;
        if (find_between(both, first, &found) && (!has_parted || found.number < parting->number)) {
            *parting = found;
            has_parted = true;
        }
    }
    free(both);
    return has_parted;
}
