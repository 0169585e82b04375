#include "op/history.h"

#include <inttypes.h>
#include <stdlib.h>

enum { WORDS = sizeof(ost_history_entry) / sizeof(uint64_t) };

void ost_history_add(ost_history *history, const ost_history_entry *entry)
{
    const uint64_t number = atomic_load_explicit(&history->count, memory_order_relaxed) + 1;
    uint64_t words[WORDS];
    memcpy(words, entry, sizeof words);
    /* A reader that sees one of these words also sees the count that came before it. */
    for (size_t i = 0; i < WORDS; i++)
        atomic_store_explicit(&history->entries[number % OST_HISTORY_CALLS][i], words[i],
                              memory_order_release);
    atomic_store_explicit(&history->count, number, memory_order_release);
}

void ost_history_read(const ost_history *history, uint64_t last, int32_t rank, bool receives,
                      ost_excerpt *excerpt)
{
    const uint64_t latest = history->count;
    *excerpt = (ost_excerpt){.last = last < latest ? last : latest, .rank = rank};
    excerpt->receives = receives;
    excerpt->count =
        excerpt->last < OST_COMPARISON_INTERVAL ? (uint32_t)excerpt->last : OST_COMPARISON_INTERVAL;
    const uint64_t first = excerpt->last - excerpt->count + 1;
    for (uint32_t k = 0; k < excerpt->count; k++) {
        uint64_t words[WORDS];
        for (size_t i = 0; i < WORDS; i++)
            words[i] = history->entries[(first + k) % OST_HISTORY_CALLS][i];
        memcpy(&excerpt->entries[k], words, sizeof words);
    }
    /* The writer may be at the entry after the latest. */
    if (history->count + 1 >= first + OST_HISTORY_CALLS)
        excerpt->count = 0;
}

bool ost_excerpt_is_valid(const ost_excerpt *excerpt)
{
    bool is_valid = excerpt->count <= OST_COMPARISON_INTERVAL && excerpt->count <= excerpt->last;
    for (uint32_t k = 0; is_valid && k < excerpt->count; k++)
        is_valid = ost_call_is_valid(&excerpt->entries[k].call);
    return is_valid;
}

static ost_status compare_call(const ost_excerpt *excerpts, int32_t size, uint64_t number,
                               ost_member_call *calls, uint64_t *total, ost_error *error)
{
    *total = 0;
    for (int32_t member = 0; member < size; member++) {
        const ost_excerpt *its = &excerpts[member];
        const ost_history_entry *entry = &its->entries[its->count - 1 - (its->last - number)];
        calls[member] = (ost_member_call){.rank = its->rank, .call = &entry->call};
        *total += entry->total;
    }
    if (size == 2 && excerpts[0].receives != excerpts[1].receives)
        return ost_transfer_compare(calls[excerpts[0].receives != 0],
                                    calls[excerpts[0].receives == 0], error);
    return ost_calls_compare(calls, size, NULL, error);
}

/* The calls are alike as far as the excerpts show, but their digests are not. */
static ost_status fail_on_total(const ost_excerpt *excerpts, int32_t size, uint64_t number,
                                bool may_be_earlier, ost_error *error)
{
    ost_error_set(
        error, OST_ERR_MISMATCH, "the members disagree on %s; that was in call %" PRIu64 "%s",
        may_be_earlier
            ? "their calls, and check=True would say how"
            : "the sizes of uneven parts, as check=True would show, or on coalescing or PREMUL_SUM",
        number, may_be_earlier ? " or before it" : "");
    for (int32_t member = 0; member < size; member++)
        ost_error_blame(error, excerpts[member].rank);
    return OST_ERR_MISMATCH;
}

static void name_call(const ost_member_call *calls, uint64_t number, ost_error *error)
{
    if (calls->call->method == OST_SEND) {
        ost_error_append(error, "; that was in send %" PRIu64 " of the pair", number);
        return;
    }
    error->late_call = number;
    ost_error_append(error, "; that was in call %" PRIu64 ", which on rank %d was ", number,
                     calls->rank);
    ost_call_describe(calls->call, error->message, sizeof error->message);
}

ost_status ost_excerpts_compare(const ost_excerpt *excerpts, int32_t size, ost_error *error)
{
    if (size < 2)
        return OST_OK;
    ost_member_call *calls = calloc((size_t)size, sizeof *calls);
    if (!calls)
        return ost_fail_memory(error);
    uint64_t first = 1, last = UINT64_MAX;
    for (int32_t member = 0; member < size; member++) {
        const uint64_t its_first = excerpts[member].last - excerpts[member].count + 1;
        first = its_first > first ? its_first : first;
        last = excerpts[member].last < last ? excerpts[member].last : last;
    }
    ost_status status = OST_OK;
    for (uint64_t number = first; status == OST_OK && number <= last && number >= first; number++) {
        uint64_t total;
        if ((status = compare_call(excerpts, size, number, calls, &total, error)) != OST_OK)
            name_call(calls, number, error);
        else if (total)
            status = fail_on_total(excerpts, size, number, number == first && first > 1, error);
    }
    free(calls);
    if (status != OST_OK)
        error->is_late = error->names_call = true;
    return status;
}
