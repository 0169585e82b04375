/* Waiting: the hooks through which a blocking call releases the GIL and notices Ctrl-C, and the
 * backoff of a polling loop. */
#ifndef OST_BASE_WAITER_H
#define OST_BASE_WAITER_H

#include <stdbool.h>

#include "base/crowding.h"
#include "base/error.h"

/* Set the two functions and zero the rest. Neither is called with a lock held. */
typedef struct ost_waiter {
    /* Lets the caller's runtime go on with other threads. It may be called many times. */
    void (*on_slow_call)(struct ost_waiter *waiter);
    /* Called a few times a second, after on_slow_call. */
    bool (*is_interrupted)(struct ost_waiter *waiter);
    int64_t started, asked;
    /* If not NULL, is_interrupted stores there how many of the runtime's threads could make a call,
     * at a moment when none can start another. */
    _Atomic int32_t *thread_count;
} ost_waiter;

/* Calls the waiter's functions when they are due. False if it is interrupted. */
bool ost_waiter_tick(ost_waiter *waiter, int64_t now);

/* Polls `is_done`, with sleeps between, for an event that rings no bell. False if the waiter is
 * interrupted. */
bool ost_waiter_poll(ost_waiter *waiter, bool (*is_done)(void *context), void *context);

/* Between two polls. */
static inline void ost_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* What wakes a waiting thread, which decides how long it may sleep. */
typedef enum {
    OST_WAKEUP_BELL,
    OST_WAKEUP_TIMER, /* the event comes by itself, but rings no bell */
    OST_WAKEUP_POLL,  /* only polling makes progress */
} ost_wakeup;

/* The backoff of a loop that polls shared memory: it spins, then yields, then sleeps on the bell.
 * It skips the spin on a core that a peer needs. Where yields are costly, it spins in their place,
 * or on such a core sleeps at once. Set the first block of fields and zero the rest. */
typedef struct {
    ost_bell *bell;
    ost_crowding *crowding; /* may be NULL if `yield` is 0 */
    int64_t spin, yield;    /* when each of those phases ends, counted from the last progress */
    ost_wakeup wakeup;

    int64_t now;      /* the last reading of the clock; 0 before the first */
    int64_t armed_at; /* that reading if the next poll is the last before a sleep, else 0 */
    int64_t idle_since;
    unsigned polls;
    uint32_t armed_word;
} ost_backoff;

/* Call it after every poll. */
void ost_backoff_step(ost_backoff *backoff, bool advanced);

#endif
