#include "core/remote/roll_call.h"

#include <stdlib.h>

#include "core/clock.h"

static int64_t patience_of(const ost_gathering *among)
{
    return OST_SECOND + 2 * ost_office_latency(among->office) + among->size * OST_MILLISECOND;
}

/* Members are overdue together, and must not all write to all. Earlier ones get a head start, and
 * one that has been asked waits for the asker's verdict. */
static bool is_its_turn(const ost_overdue_call *call, int64_t now)
{
    const ost_gathering *among = call->among;
    const int doublings = among->position ? 32 - __builtin_clz((unsigned)among->position) : 0;
    const int64_t asked_at = call->presence->asked_at;
    return now - call->due_at >= ost_office_latency(among->office) * 2 * doublings &&
           (!asked_at || now - asked_at > 2 * patience_of(among));
}

static void ask(ost_roll_call *roll, const ost_overdue_call *call, int64_t now)
{
    const ost_gathering *among = call->among;
    roll->subject = ost_office_new_subject(among->office);
    roll->is_urgent = call->is_urgent;
    roll->ends_at = now + patience_of(among);
    roll->attendance[among->position] = OST_PRESENT;
    for (int32_t member = 0; member < among->size; member++) {
        const ost_envelope question = ost_question_for(call->presence, call->lane, call->number,
                                                       roll->subject, (uint64_t)member);
        if (member != among->position)
            ost_office_send(among->office, among->members[member].rank, question, NULL, 0);
    }
}

/* An excerpt is only a help, so one that finds no memory is dropped. */
static void keep_excerpt(ost_roll_call *roll, int32_t size, uint64_t member,
                         const ost_letter *answer)
{
    const ost_excerpt *excerpt = (const ost_excerpt *)answer->body;
    if (answer->body_bytes != sizeof *excerpt || !ost_excerpt_is_sound(excerpt) ||
        (!roll->excerpts && !(roll->excerpts = calloc((size_t)size, sizeof *excerpt))))
        return;
    roll->excerpts[member] = *excerpt;
    roll->excerpts[member].rank = answer->envelope.sender;
}

bool ost_roll_call_advance(ost_roll_call *roll, const ost_overdue_call *call, int64_t now)
{
    const ost_gathering *among = call->among;
    if (!roll->attendance) {
        if (!call->is_urgent && !is_its_turn(call, now))
            return false;
        if (!(roll->attendance = calloc((size_t)among->size, 1)))
            return true;
        ask(roll, call, now);
    }
    for (ost_letter *answer; (answer = ost_office_take(among->office, roll->subject));
         free(answer)) {
        const uint64_t *values = answer->envelope.values;
        if (values[1] < (uint64_t)among->size) {
            /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it has a byte for each member */
            roll->attendance[values[1]] = values[0] > call->number ? OST_PRESENT : OST_BEHIND;
            keep_excerpt(roll, among->size, values[1], answer);
        }
        roll->answers++;
    }
    return roll->answers >= among->size - 1 || now >= roll->ends_at;
}

void ost_roll_call_free(ost_roll_call *roll)
{
    free(roll->attendance);
    free(roll->excerpts);
    *roll = (ost_roll_call){0};
}
