/* A clock for stamping every call, at a third of the cost of ost_now.
 *
 * It counts at an unknown but steady rate of 1 to 5 per nanosecond, alike on all ranks of a host.
 * Whoever reads a stamp turns it into a time, from two moments at which both clocks were read. */
#ifndef OST_BASE_TICKS_H
#define OST_BASE_TICKS_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/clock.h"

extern _Atomic bool ost_has_steady_counter;

/* ost_now, out of line so that it costs nothing on processors that have the counter. */
__attribute__((cold)) int64_t ost_ticks_without_counter(void);

/* Not before the process's first ost_moment_now. */
static inline int64_t ost_ticks(void)
{
#if defined(__x86_64__)
    if (__builtin_expect(ost_has_steady_counter, true))
        return (int64_t)__builtin_ia32_rdtsc();
#endif
    return ost_ticks_without_counter();
}

typedef struct {
    int64_t ticks, time;
} ost_moment;

ost_moment ost_moment_now(void);

typedef struct {
    ost_moment now;
    double nanoseconds_per_tick;
} ost_tick_scale;

/* Good for the stamps that were taken since `origin`. */
ost_tick_scale ost_tick_scale_since(ost_moment origin);

static inline int64_t ost_ticks_to_duration(const ost_tick_scale *scale, int64_t ticks)
{
    return (int64_t)((double)ticks * scale->nanoseconds_per_tick);
}

static inline int64_t ost_ticks_to_time(const ost_tick_scale *scale, int64_t stamp)
{
    return scale->now.time + ost_ticks_to_duration(scale, stamp - scale->now.ticks);
}

#endif
