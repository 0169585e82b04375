#include "base/ticks.h"

#include <pthread.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum { TRIES = 3 };

_Atomic bool ost_has_steady_counter;

int64_t ost_ticks_without_counter(void)
{
    return ost_now();
}

static void look_for_counter(void)
{
#if defined(__x86_64__)
    const unsigned power_leaf = 0x80000007U, invariant_tsc = 1U << 8U;
    unsigned a, b, c, d;
    ost_has_steady_counter = __get_cpuid(power_leaf, &a, &b, &c, &d) && (d & invariant_tsc);
#endif
}

ost_moment ost_moment_now(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_for_counter);
    /* The thread may be preempted between the two clocks, so the closest pair of readings
     * counts. */
    ost_moment best = {0};
    for (int64_t tries = 0, closest = INT64_MAX; tries < TRIES; tries++) {
        const int64_t before = ost_now(), ticks = ost_ticks(), after = ost_now();
        if (after - before < closest)
            best = (ost_moment){.ticks = ticks, .time = before + (closest = after - before) / 2};
    }
    return best;
}

ost_tick_scale ost_tick_scale_since(ost_moment origin)
{
    const ost_moment now = ost_moment_now();
    const int64_t ticks = now.ticks - origin.ticks;
    return (ost_tick_scale){now, ticks > 0 ? (double)(now.time - origin.time) / (double)ticks : 1};
}
