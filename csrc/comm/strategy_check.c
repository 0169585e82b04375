#include "comm/strategy_check.h"

#include "base/clock.h"
#include "op/blame.h"
#include "record/fingerprint.h"

/* What `theirs` has declared last that `own` has not, if it lacks `strategy`. */
static const ost_fingerprint *find_conflicting(const ost_record *own, uint64_t strategy,
                                               const ost_record *theirs)
{
    if (!theirs || own->fingerprint_count > OST_FINGERPRINTS)
        return NULL;
    const ost_fingerprint *conflicting = NULL;
    for (int32_t i = ost_fingerprint_count(theirs); !conflicting && i-- > 0;)
        if (!ost_fingerprint_find(own, theirs->fingerprints[i].hash))
            conflicting = &theirs->fingerprints[i];
    /* Asked last, as the rank may be declaring both just now. */
    return conflicting && !ost_fingerprint_find(theirs, strategy) &&
                   theirs->fingerprint_count <= OST_FINGERPRINTS
               ? conflicting
               : NULL;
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
} conflict;

/* Only a rank of this host that has one strategy of the two takes part. */
static ost_vote vote_of(const void *context, int32_t rank)
{
    const conflict *between = context;
    const ost_record *record = ost_peers_record(between->peers, rank);
    const bool has_first = record && ost_fingerprint_find(record, between->hashes[0]);
    const bool has_second = record && ost_fingerprint_find(record, between->hashes[1]);
    return (ost_vote){has_first == has_second ? -1 : rank, has_first};
}

static ost_status fail(const ost_job *job, const ost_fingerprint *own, int32_t other,
                       const ost_fingerprint *conflicting, ost_error *error)
{
    ost_error_set(error, OST_ERR_MISMATCH, "%s", "");
    append_both(job->settings.rank, own->text, other, conflicting->text, error);
    ost_blame_minority(job->settings.size, vote_of,
                       &(conflict){job->peers, {own->hash, conflicting->hash}}, error);
    return OST_ERR_MISMATCH;
}

ost_status ost_strategies_compare(const ost_link *link, const ost_request *request,
                                  ost_error *error)
{
    const ost_job *job = link->comm->job;
    const ost_fingerprint *own =
        link->comm->peers ? ost_fingerprint_find(job->record, request->strategy) : NULL;
    for (int32_t member = 0; own && member < link->size; member++) {
        const int32_t rank = link->members[member].rank;
        const ost_record *theirs = ost_peers_record(job->peers, rank);
        const ost_fingerprint *conflicting = find_conflicting(job->record, own->hash, theirs);
        /* With other axes it may be a second strategy, and the member just slow to build this. */
        if (conflicting && conflicting->span == own->span &&
            (conflicting->names == own->names ||
             (request->stalled_since && is_stalled_in(theirs, conflicting->hash))))
            return fail(job, own, rank, conflicting, error);
    }
    return OST_OK;
}

void ost_strategies_hint(const ost_link *link, const ost_request *request, ost_error *error)
{
    const ost_job *job = link->comm->job;
    const ost_fingerprint *own =
        link->comm->peers ? ost_fingerprint_find(job->record, request->strategy) : NULL;
    for (int32_t i = 0; own && i < error->culprit_count; i++) {
        const int32_t rank = error->culprits[i];
        const ost_fingerprint *conflicting =
            find_conflicting(job->record, own->hash, ost_peers_record(job->peers, rank));
        ost_root_cause root_cause;
        /* Only its last is known, and one over other ranks may well stand beside this one. */
        const bool conflicts_remotely =
            job->oob && ost_oob_find_root_cause(job->oob, rank, &root_cause) &&
            root_cause.strategy && root_cause.strategy_span == own->span &&
            job->record->fingerprint_count <= OST_FINGERPRINTS &&
            !ost_fingerprint_find(job->record, root_cause.strategy);
        if (!conflicting && !conflicts_remotely)
            continue;
        ost_error_append(error, "; ");
        append_both(job->settings.rank, own->text, rank,
                    conflicting ? conflicting->text : root_cause.strategy_text, error);
        return;
    }
}
