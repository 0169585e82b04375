#include "base/waiter.h"

#include <sched.h>

#include "base/clock.h"

/* Handing the interpreter to a busy thread costs milliseconds, so a short wait keeps it. */
static const int64_t SLOW_CALL = 20 * OST_MICROSECOND;
/* Bounds how late Ctrl-C and a timeout are seen. */
static const int64_t LONGEST_SLEEP = 50 * OST_MILLISECOND;
enum { POLLS_PER_CLOCK_READING = 16 };

bool ost_waiter_tick(ost_waiter *waiter, int64_t now)
{
    if (!waiter->started)
        waiter->started = waiter->asked = now;
    if (now - waiter->started < SLOW_CALL)
        return true;
    waiter->on_slow_call(waiter);
    if (now - waiter->asked < LONGEST_SLEEP)
        return true;
    waiter->asked = now;
    return !waiter->is_interrupted(waiter);
}

/* Oversleeps by a small share of the time already waited. */
static int64_t sleep_after(int64_t waited)
{
    const int64_t duration = 10 * OST_MICROSECOND + waited / 32;
    return duration < LONGEST_SLEEP ? duration : LONGEST_SLEEP;
}

bool ost_waiter_poll(ost_waiter *waiter, bool (*is_done)(void *context), void *context)
{
    const int64_t start = ost_now();
    while (!is_done(context)) {
        const int64_t now = ost_now();
        waiter->on_slow_call(waiter);
        if (!ost_waiter_tick(waiter, now))
            return false;
        ost_sleep(sleep_after(now - start));
    }
    return true;
}

static int64_t choose_sleep(const ost_backoff *backoff)
{
    if (backoff->wakeup == OST_WAKEUP_BELL)
        return LONGEST_SLEEP;
    const int64_t duration = sleep_after(backoff->now - backoff->idle_since);
    return backoff->wakeup == OST_WAKEUP_POLL && duration > OST_MILLISECOND ? OST_MILLISECOND
                                                                            : duration;
}

/* A library that must be polled moves data meanwhile, so its spin is never skipped. */
static int64_t spin_of(const ost_backoff *backoff)
{
    const bool skips =
        backoff->crowding && backoff->crowding->shares_core && backoff->wakeup != OST_WAKEUP_POLL;
    return skips ? 0 : backoff->spin;
}

/* False if it is better to sleep. Beside a busy process, a rank that sleeps loses the core for a
 * time slice. Its peer then falls asleep too, and they take turns at being late. */
static bool yield_or_spin(const ost_backoff *backoff)
{
    const bool shares_core = ost_crowding_update(backoff->crowding, backoff->bell);
    if (shares_core && backoff->wakeup == OST_WAKEUP_POLL) {
        sched_yield();
        return true;
    }
    if (ost_crowding_try_yield(backoff->crowding, backoff->now))
        return true;
    ost_relax();
    return !shares_core && backoff->spin > 0;
}

void ost_backoff_step(ost_backoff *backoff, bool advanced)
{
    if (advanced) {
        backoff->now = backoff->idle_since = ost_now();
        backoff->armed_at = 0;
        return;
    }
    const int64_t spin = spin_of(backoff);
    const bool was_armed = backoff->armed_at != 0;
    if (was_armed) {
        ost_bell_sleep(backoff->bell, backoff->armed_word, choose_sleep(backoff));
        backoff->armed_at = 0;
    } else if (backoff->now - backoff->idle_since < spin &&
               ++backoff->polls % POLLS_PER_CLOCK_READING) {
        ost_relax();
        return;
    }
    backoff->now = ost_now();
    if (!backoff->idle_since)
        backoff->idle_since = backoff->now;
    const int64_t idle = backoff->now - backoff->idle_since;
    /* Poll before arming again: the usual wake-up brings what was awaited. */
    if (was_armed || idle < spin || (idle < backoff->yield && yield_or_spin(backoff)))
        return;
    backoff->armed_word = ost_bell_arm(backoff->bell);
    backoff->armed_at = backoff->now;
}
