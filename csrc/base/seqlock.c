#include "base/seqlock.h"

#include <sched.h>
#include <string.h>

enum { TRIES = 8 };

void ost_seqlock_write_bytes(_Atomic uint32_t *version, void *shared, const void *value,
                             size_t bytes)
{
    while (atomic_fetch_or(version, 1U) & 1U)
        sched_yield();
    _Atomic uint32_t *words = shared;
    for (size_t i = 0; i < bytes / sizeof *words; i++) {
        uint32_t word;
        memcpy(&word, (const char *)value + i * sizeof word, sizeof word);
        atomic_store_explicit(&words[i], word, memory_order_release);
    }
    ++*version;
}

bool ost_seqlock_read_bytes(const _Atomic uint32_t *version, const void *shared, void *copy,
                            size_t bytes)
{
    const _Atomic uint32_t *words = shared;
    for (int tries = 0; tries < TRIES; tries++) {
        const uint32_t before = *version;
        if (before == 0)
            return false;
        for (size_t i = 0; i < bytes / sizeof *words; i++) {
            const uint32_t word = atomic_load_explicit(&words[i], memory_order_acquire);
            memcpy((char *)copy + i * sizeof word, &word, sizeof word);
        }
        if (before % 2 == 0 && *version == before)
            return true;
        sched_yield();
    }
    return false;
}
