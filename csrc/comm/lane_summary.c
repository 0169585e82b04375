#include "comm/lane_summary.h"

#include <stdlib.h>

#include "comm/device_comparison.h"

ost_lane_summary ost_lane_summarise(const ost_lane *lane, bool only_blocking)
{
    const ost_link *link = lane->link;
    const uint64_t count = ost_comparison_history(lane)->count;
    const bool is_callers = pthread_equal(link->caller, pthread_self());
    return (ost_lane_summary){.key = ost_comparison_key(lane),
                              .count = count,
                              .due = !is_callers     ? 0
                                     : only_blocking ? lane->last_blocking
                                                     : count,
                              .total = lane->total,
                              .size = link->size,
                              .rank = link->comm->job->settings.rank,
                              .is_idle = is_callers};
}

void ost_link_keep_summaries(const ost_link *link, bool is_orderly)
{
    ost_job *job = link->comm->job;
    for (size_t i = 0; i < OST_LENGTH(link->lanes); i++) {
        ost_closed_lane *kept =
            ost_comparison_history(&link->lanes[i]) ? calloc(1, sizeof *kept) : NULL;
        if (!kept)
            continue;
        kept->summary = ost_lane_summarise(&link->lanes[i], false);
        kept->summary.due = is_orderly ? kept->summary.count : 0;
        kept->summary.is_idle = is_orderly;
        kept->summary.is_closed = true;
        ost_history_read(ost_comparison_history(&link->lanes[i]), UINT64_MAX, job->settings.rank,
                         i == 1, &kept->excerpt);
        kept->group = link->comm->id;
        ost_ranks_describe(&link->comm->members, kept->members, sizeof kept->members);
        pthread_mutex_lock(&job->lock);
        kept->next = job->closed_lanes;
        job->closed_lanes = kept;
        pthread_mutex_unlock(&job->lock);
    }
}
