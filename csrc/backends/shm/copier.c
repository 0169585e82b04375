#include "backends/shm/copier.h"

#include "base/ticks.h"

enum { MOST_VOTES = 2, COPIES_WHEN_SURE = 64 };

static void copy(bool past_caches, char *to, const char *from, size_t bytes)
{
    (past_caches ? ost_copy_past_caches : ost_copy)(to, from, bytes);
}

static int64_t time_copy(bool past_caches, char *to, const char *from, size_t bytes)
{
    const int64_t start = ost_ticks();
    copy(past_caches, to, from, bytes);
    atomic_thread_fence(memory_order_seq_cst); /* waits for the stores */
    return ost_ticks() - start;
}

/* Writing past the caches makes the reader fetch from memory, so it must be clearly faster. With a
 * smaller factor it would be chosen between cores that share a cache, where it is slower. */
static void vote(ost_shm_copier *copier, double through, double past)
{
    const int32_t votes = copier->votes + (through > 2.3 * past ? 1 : -1);
    const bool is_sure = votes > MOST_VOTES || votes <= -MOST_VOTES;
    if (!is_sure)
        copier->votes = votes;
    copier->until_trial = is_sure ? COPIES_WHEN_SURE : 0;
}

void ost_shm_copy_in_bulk(ost_shm_copier *copier, char *to, const char *from, size_t bytes)
{
    const bool past_caches = copier->votes > 0;
    if (copier->until_trial > 0) {
        copier->until_trial--;
        copy(past_caches, to, from, bytes);
    } else if (bytes > 2 * copier->timed_bytes || copier->timed_bytes > 2 * bytes) {
        copier->timed_bytes = bytes;
        copier->timed_ticks = time_copy(past_caches, to, from, bytes);
    } else {
        const double usual = (double)copier->timed_ticks / (double)copier->timed_bytes;
        const double other = (double)time_copy(!past_caches, to, from, bytes) / (double)bytes;
        vote(copier, past_caches ? other : usual, past_caches ? usual : other);
        copier->timed_bytes = 0;
    }
}
