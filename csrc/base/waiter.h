/* How a blocking call lets its caller's runtime carry on, and how it passes the time. */
#ifndef OST_BASE_WAITER_H
#define OST_BASE_WAITER_H

#include <stdbool.h>

#include "base/bell.h"
#include "base/error.h"

/* Set the two functions and zero the rest. Neither is called with a lock held. */
typedef struct ost_waiter {
    /* The call has proved slow. May be called many times. */
    void (*on_slow_call)(struct ost_waiter *waiter);
    /* Asked a few times a second, after on_slow_call. */
    bool (*is_interrupted)(struct ost_waiter *waiter);
    int64_t started, asked;
    /* If not NULL, is_interrupted stores there how many of the runtime's threads could make a call,
     * at a moment when none can start another. */
    _Atomic int32_t *thread_count;
} ost_waiter;

/* Calls the waiter's functions when they are due. False if it is interrupted. */
bool ost_waiter_tick(ost_waiter *waiter, int64_t now);

/* Sleeps until `is_done`, for what no bell announces. False if the waiter is interrupted. */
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

/* How what is awaited comes, which decides how long one may sleep. */
typedef enum {
    OST_WAKEUP_BELL,
    OST_WAKEUP_TIMER, /* by itself, but without a ring */
    OST_WAKEUP_POLL,  /* only over many polls */
} ost_wakeup;

/* Paces a loop that polls shared memory: it spins, then yields, then sleeps on the bell.
 * Set the first block of fields and zero the rest. */
typedef struct {
    ost_bell *bell;
    int64_t spin, yield; /* when each of those phases ends, counted from the last progress */
    ost_wakeup wakeup;

    int64_t now;      /* the last reading of the clock; 0 before the first */
    int64_t armed_at; /* that reading if the next poll is the last before a sleep, else 0 */
    int64_t idle_since;
    unsigned polls;
    uint32_t ticket;
} ost_backoff;

/* Call it after every poll. */
void ost_backoff_step(ost_backoff *backoff, bool advanced);

#endif
