#include "bootstrap/probe.h"

#include <stdlib.h>

#include "base/clock.h"

static int64_t patience_of(const ost_store_rendezvous *among)
{
    return OST_SECOND + 2 * ost_oob_latency(among->oob) + among->size * OST_MILLISECOND;
}

/* Members are overdue together, and must not all write to all. Earlier ones get a head start, and
 * one that has been asked waits for the asker's verdict. */
static bool is_its_turn(const ost_overdue_call *call, int64_t now)
{
    const ost_store_rendezvous *among = call->among;
    const int doublings = among->position ? 32 - __builtin_clz((unsigned)among->position) : 0;
    const int64_t asked_at = call->counters->asked_at;
    return now - call->due_at >= ost_oob_latency(among->oob) * 2 * doublings &&
           (!asked_at || now - asked_at > 2 * patience_of(among));
}

static void ask(ost_probe *roll, const ost_overdue_call *call, int64_t now)
{
    const ost_store_rendezvous *among = call->among;
    roll->tag = ost_oob_new_tag(among->oob);
    roll->is_urgent = call->is_urgent;
    roll->ends_at = now + patience_of(among);
    roll->replies[among->position] = OST_REPLY_POSTED;
    for (int32_t member = 0; member < among->size; member++) {
        const ost_oob_header question = ost_oob_probe_header(
            call->counters, call->lane, call->number, roll->tag, (uint64_t)member);
        if (member != among->position)
            ost_oob_send(among->oob, among->members[member].rank, question, NULL, 0);
    }
}

/* An excerpt is only a help, so one that finds no memory is dropped. */
static void keep_excerpt(ost_probe *roll, int32_t size, uint64_t member,
                         const ost_oob_message *answer)
{
    const ost_excerpt *excerpt = (const ost_excerpt *)answer->body;
    if (answer->body_bytes != sizeof *excerpt || !ost_excerpt_is_sound(excerpt) ||
        (!roll->excerpts && !(roll->excerpts = calloc((size_t)size, sizeof *excerpt))))
        return;
    roll->excerpts[member] = *excerpt;
    roll->excerpts[member].rank = answer->header.sender;
}

bool ost_probe_advance(ost_probe *roll, const ost_overdue_call *call, int64_t now)
{
    const ost_store_rendezvous *among = call->among;
    if (!roll->replies) {
        if (!call->is_urgent && !is_its_turn(call, now))
            return false;
        if (!(roll->replies = calloc((size_t)among->size, 1)))
            return true;
        ask(roll, call, now);
    }
    for (ost_oob_message *answer; (answer = ost_oob_take(among->oob, roll->tag)); free(answer)) {
        const uint64_t *values = answer->header.values;
        if (values[1] < (uint64_t)among->size) {
            /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it has a byte for each member */
            roll->replies[values[1]] =
                values[0] > call->number ? OST_REPLY_POSTED : OST_REPLY_BEHIND;
            keep_excerpt(roll, among->size, values[1], answer);
        }
        roll->answers++;
    }
    return roll->answers >= among->size - 1 || now >= roll->ends_at;
}

void ost_probe_free(ost_probe *roll)
{
    free(roll->replies);
    free(roll->excerpts);
    *roll = (ost_probe){0};
}
