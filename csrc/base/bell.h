/* A rank's doorbell: the one futex on which all its threads sleep, whatever they wait for.
 *
 * A thread arms the bell, checks once more for what it awaits, and then sleeps. A writer makes its
 * data visible with a sequentially consistent store, or a store and such a fence, and then rings.
 * Ringing a bell that is not armed costs one load. */
#ifndef OST_BASE_BELL_H
#define OST_BASE_BELL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    _Atomic uint32_t word; /* bit 0: armed; the rest counts rings */
    _Atomic int32_t core;  /* 1 plus the core on which the rank last waited; see crowding.h */
} ost_bell;

/* Returns the word to pass to ost_bell_sleep. */
static inline uint32_t ost_bell_arm(ost_bell *bell)
{
    return atomic_fetch_or(&bell->word, 1U) | 1U;
}

static inline bool ost_bell_is_armed(const ost_bell *bell)
{
    return atomic_load_explicit(&bell->word, memory_order_relaxed) & 1U;
}

/* Returns at any ring since the bell was armed, at a signal, or after `duration` nanoseconds. */
void ost_bell_sleep(ost_bell *bell, uint32_t armed_word, int64_t duration);

void ost_bell_wake(ost_bell *bell, uint32_t armed);

static inline void ost_bell_ring(ost_bell *bell)
{
    const uint32_t word = atomic_load(&bell->word);
    if (word & 1U)
        ost_bell_wake(bell, word);
}

#endif
