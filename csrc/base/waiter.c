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

void ost_backoff_step(ost_backoff *backoff, bool advanced)
{
    if (advanced) {
        backoff->now = backoff->idle_since = ost_now();
        backoff->armed_at = 0;
        return;
    }
    if (backoff->now - backoff->idle_since < backoff->spin &&
        ++backoff->polls % POLLS_PER_CLOCK_READING) {
        ost_relax();
        return;
    }
    if (backoff->armed_at)
        ost_bell_sleep(backoff->bell, backoff->armed_word, choose_sleep(backoff));
    backoff->now = ost_now();
    if (!backoff->idle_since)
        backoff->idle_since = backoff->now;
    const int64_t idle = backoff->now - backoff->idle_since;
    if (idle < backoff->spin)
        return;
    if (idle < backoff->yield) {
        sched_yield();
    } else if (backoff->armed_at) {
        /* Poll before arming again: the usual wake-up brings what was awaited. */
        backoff->armed_at = 0;
    } else {
        backoff->armed_word = ost_bell_arm(backoff->bell);
        backoff->armed_at = backoff->now;
    }
}
