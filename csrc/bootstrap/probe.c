#include "bootstrap/probe.h"

#include <stdlib.h>

#include "base/clock.h"

static int64_t timeout_of(const ost_store_rendezvous *rendezvous)
{
    return OST_SECOND + 2 * ost_oob_latency(rendezvous->oob) + rendezvous->size * OST_MILLISECOND;
}

/* The members are overdue at the same time, and must not all write to all. Earlier members start
 * first, and a member that has been probed waits for the prober's report. */
static bool may_start(const ost_overdue_call *call, int64_t now)
{
    const ost_store_rendezvous *rendezvous = call->rendezvous;
    const int doublings =
        rendezvous->position ? 32 - __builtin_clz((unsigned)rendezvous->position) : 0;
    const int64_t asked_at = call->counters->asked_at;
    return now - call->due_at >= ost_oob_latency(rendezvous->oob) * 2 * doublings &&
           (!asked_at || now - asked_at > 2 * timeout_of(rendezvous));
}

static void send_requests(ost_probe *probe, const ost_overdue_call *call, int64_t now)
{
    const ost_store_rendezvous *rendezvous = call->rendezvous;
    probe->tag = ost_oob_new_tag(rendezvous->oob);
    probe->is_urgent = call->is_urgent;
    probe->ends_at = now + timeout_of(rendezvous);
    probe->replies[rendezvous->position] = OST_REPLY_POSTED;
    for (int32_t member = 0; member < rendezvous->size; member++) {
        const ost_oob_header request = ost_oob_probe_header(
            call->counters, call->lane, call->number, probe->tag, (uint64_t)member);
        if (member != rendezvous->position)
            ost_oob_send(rendezvous->oob, rendezvous->members[member].rank, request, NULL, 0);
    }
}

/* An excerpt only improves a message, so it is dropped if memory is short. */
static void keep_excerpt(ost_probe *probe, int32_t size, uint64_t member,
                         const ost_oob_message *reply)
{
    const ost_excerpt *excerpt = (const ost_excerpt *)reply->body;
    if (reply->body_bytes != sizeof *excerpt || !ost_excerpt_is_valid(excerpt) ||
        (!probe->excerpts && !(probe->excerpts = calloc((size_t)size, sizeof *excerpt))))
        return;
    probe->excerpts[member] = *excerpt;
    probe->excerpts[member].rank = reply->header.sender;
}

bool ost_probe_advance(ost_probe *probe, const ost_overdue_call *call, int64_t now)
{
    const ost_store_rendezvous *rendezvous = call->rendezvous;
    if (!probe->replies) {
        if (!call->is_urgent && !may_start(call, now))
            return false;
        if (!(probe->replies = calloc((size_t)rendezvous->size, 1)))
            return true;
        send_requests(probe, call, now);
    }
    for (ost_oob_message *reply; (reply = ost_oob_take(rendezvous->oob, probe->tag)); free(reply)) {
        const uint64_t *values = reply->header.values;
        if (values[1] < (uint64_t)rendezvous->size) {
            /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it has a byte for each member */
            probe->replies[values[1]] =
                values[0] > call->number ? OST_REPLY_POSTED : OST_REPLY_BEHIND;
            keep_excerpt(probe, rendezvous->size, values[1], reply);
        }
        probe->reply_count++;
    }
    return probe->reply_count >= rendezvous->size - 1 || now >= probe->ends_at;
}

void ost_probe_free(ost_probe *probe)
{
    free(probe->replies);
    free(probe->excerpts);
    *probe = (ost_probe){0};
}
