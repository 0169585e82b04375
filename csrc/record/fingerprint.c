#include "record/fingerprint.h"

#include <stdio.h>

#include "base/clock.h"
#include "base/hash.h"
#include "op/blame.h"

static uint64_t hash_name(ost_axis axis)
{
    return ost_hash_bytes(axis.name, strlen(axis.name));
}

uint64_t ost_fingerprint_hash(const ost_layout *layout)
{
    uint64_t hash = ost_ranks_hash(&layout->cells);
    for (int32_t k = 0; k < layout->shape.count; k++) {
        const ost_axis axis = layout->shape.axes[k];
        if (axis.degree > 1)
            hash = ost_hash_add(ost_hash_add(hash, hash_name(axis)), (uint64_t)axis.degree);
    }
    return hash | 1U;
}

static int32_t count_listed(const ost_record *record)
{
    const int32_t declared = record->declared;
    return declared < OST_FINGERPRINTS ? declared : OST_FINGERPRINTS;
}

static const ost_fingerprint *find(const ost_record *record, uint64_t hash)
{
    for (int32_t i = count_listed(record); i-- > 0;)
        if (record->declarations[i].hash == hash)
            return &record->declarations[i];
    return NULL;
}

static uint64_t hash_in_any_order(const ost_ranks *ranks)
{
    ost_ranks sorted;
    if (ost_ranks_copy(&sorted, ranks, &(ost_error){0}) != OST_OK)
        return ost_ranks_hash(ranks);
    ost_ranks_sort(&sorted);
    const uint64_t hash = ost_ranks_hash(&sorted);
    ost_ranks_free(&sorted);
    return hash;
}

static ost_fingerprint describe(const ost_layout *layout, uint64_t hash)
{
    const ost_ranks *cells = &layout->cells, in_order = ost_ranks_range(0, cells->size);
    ost_fingerprint made = {.hash = hash, .span = hash_in_any_order(cells)};
    for (int32_t k = 0; k < layout->shape.count; k++)
        made.names += hash_name(layout->shape.axes[k]);
    ost_grid_shape_describe(&layout->shape, made.text, sizeof made.text);
    if (!ost_ranks_equal(cells, &in_order)) {
        ost_text_append(made.text, sizeof made.text, " over ranks ");
        ost_ranks_describe(cells, made.text, sizeof made.text);
    }
    return made;
}

void ost_fingerprint_record(ost_record *record, int32_t rank, const ost_layout *layout,
                            uint64_t hash)
{
    if (record->place.value.declaration.hash == hash)
        return;
    ost_place place = {.declaration = describe(layout, hash),
                       .own_cell = ost_layout_find(layout, rank),
                       .axis_count = layout->shape.count};
    for (int32_t k = 0; k < place.axis_count; k++) {
        place.degrees[k] = layout->shape.axes[k].degree;
        snprintf(place.names[k], sizeof place.names[k], "%s", layout->shape.axes[k].name);
    }
    if (!layout->cells.list)
        place.cells = layout->cells;
    ost_seqlock_write(&record->place, &place);
    if (find(record, hash) || record->declared > OST_FINGERPRINTS)
        return;
    if (record->declared < OST_FINGERPRINTS)
        record->declarations[record->declared] = place.declaration;
    record->declared++;
}

bool ost_fingerprint_describe_rank(const ost_record *record, int32_t rank, char *text,
                                   size_t capacity)
{
    ost_identity owner;
    ost_place place;
    if (!ost_seqlock_read(&record->identity, &owner) || !ost_seqlock_read(&record->place, &place))
        return false;
    int32_t cell = owner.rank == rank     ? place.own_cell
                   : place.cells.size > 0 ? ost_ranks_find(&place.cells, rank)
                                          : -1;
    if (cell < 0)
        return false;
    int32_t coords[OST_MAX_AXES];
    for (int32_t k = place.axis_count - 1; k >= 0; cell /= place.degrees[k--])
        coords[k] = cell % place.degrees[k];
    bool is_told = false;
    for (int32_t k = 0; k < place.axis_count; k++) {
        if (place.degrees[k] == 1)
            continue;
        ost_text_append(text, capacity, "%s%s=%d", is_told ? ", " : "", place.names[k], coords[k]);
        is_told = true;
    }
    return is_told;
}

/* What `theirs` has declared last that `own` has not, if it lacks `strategy`. */
static const ost_fingerprint *find_rival(const ost_record *own, uint64_t strategy,
                                         const ost_record *theirs)
{
    if (!theirs || own->declared > OST_FINGERPRINTS)
        return NULL;
    const ost_fingerprint *rival = NULL;
    for (int32_t i = count_listed(theirs); !rival && i-- > 0;)
        if (!find(own, theirs->declarations[i].hash))
            rival = &theirs->declarations[i];
    /* Asked last, as the rank may be declaring both just now. */
    return rival && !find(theirs, strategy) && theirs->declared <= OST_FINGERPRINTS ? rival : NULL;
}

static bool is_stalled_in(const ost_record *record, uint64_t strategy)
{
    const int64_t now = ost_now();
    ost_stall stall;
    for (int32_t slot = 0; slot < OST_STALLS; slot++)
        if (ost_record_read_stall(record, slot, now, &stall) && stall.strategy == strategy)
            return true;
    return false;
}

static void append_both(int32_t rank, const char *text, int32_t other, const char *others,
                        ost_error *error)
{
    ost_error_append(error,
                     "the ranks declared different strategies: rank %d has [%s], but rank %d has "
                     "[%s]",
                     rank, text, other, others);
}

typedef struct {
    ost_peers *peers;
    uint64_t hashes[2];
} rivalry;

/* Only a rank of this host that has one strategy of the two takes part. */
static ost_vote vote_of(const void *context, int32_t rank)
{
    const rivalry *between = context;
    const ost_record *record = ost_peers_record(between->peers, rank);
    const bool has_first = record && find(record, between->hashes[0]);
    const bool has_second = record && find(record, between->hashes[1]);
    return (ost_vote){has_first == has_second ? -1 : rank, has_first};
}

static ost_status fail(const ost_job *job, const ost_fingerprint *own, int32_t other,
                       const ost_fingerprint *rival, ost_error *error)
{
    ost_error_set(error, OST_ERR_MISMATCH, "%s", "");
    append_both(job->settings.rank, own->text, other, rival->text, error);
    ost_blame_minority(job->settings.size, vote_of,
                       &(rivalry){job->peers, {own->hash, rival->hash}}, error);
    return OST_ERR_MISMATCH;
}

ost_status ost_strategies_compare(const ost_link *link, const ost_request *request,
                                  ost_error *error)
{
    const ost_job *job = link->comm->job;
    const ost_fingerprint *own = link->comm->peers ? find(job->record, request->strategy) : NULL;
    for (int32_t member = 0; own && member < link->shm_rendezvous.size; member++) {
        const int32_t rank = link->members[member].rank;
        const ost_record *theirs = ost_peers_record(job->peers, rank);
        const ost_fingerprint *rival = find_rival(job->record, own->hash, theirs);
        /* With other axes it may be a second strategy, and the member just slow to build this. */
        if (rival && rival->span == own->span &&
            (rival->names == own->names ||
             (request->stalled_since && is_stalled_in(theirs, rival->hash))))
            return fail(job, own, rank, rival, error);
    }
    return OST_OK;
}

void ost_strategies_hint(const ost_link *link, const ost_request *request, ost_error *error)
{
    const ost_job *job = link->comm->job;
    const ost_fingerprint *own = link->comm->peers ? find(job->record, request->strategy) : NULL;
    for (int32_t i = 0; own && i < error->culprit_count; i++) {
        const int32_t rank = error->culprits[i];
        const ost_fingerprint *rival =
            find_rival(job->record, own->hash, ost_peers_record(job->peers, rank));
        ost_root_cause lead;
        /* Only its last is known, and one over other ranks may well stand beside this one. */
        const bool is_far_rival = job->oob && ost_oob_find_lead(job->oob, rank, &lead) &&
                                  lead.strategy && lead.strategy_span == own->span &&
                                  job->record->declared <= OST_FINGERPRINTS &&
                                  !find(job->record, lead.strategy);
        if (!rival && !is_far_rival)
            continue;
        ost_error_append(error, "; ");
        append_both(job->settings.rank, own->text, rank, rival ? rival->text : lead.strategy_text,
                    error);
        return;
    }
}
