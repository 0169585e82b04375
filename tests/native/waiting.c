/* The backoff on a simulated clock and scheduler, for test_waiting.py. */
#include <sched.h>

#include "base/clock.h"
#include "base/waiter.h"

static int64_t now = OST_SECOND, yield_cost;
static ost_bell own, peer;
static ost_crowding crowding;
int64_t yields, sleeps, asleep;

int clock_gettime(clockid_t clock, struct timespec *time) // NOLINT(*-parameter-name)
{
    (void)clock;
    *time = ost_timespec(now);
    return 0;
}

int sched_getcpu(void)
{
    return 0;
}

int sched_yield(void)
{
    yields++;
    now += yield_cost;
    return 0;
}

/* Returns the nanoseconds by which the wait overshot an event that came after `delay`. */
int64_t wait_for(int64_t delay, int64_t cost, int32_t peers_core, bool is_peer_asleep)
{
    enum { POLL = 50, WAKE_UP = 30000 };
    if (crowding.peer_count == 0)
        ost_crowding_add_peer(&crowding, &peer);
    peer.core = peers_core + 1;
    peer.word = is_peer_asleep;
    yield_cost = cost;
    const int64_t due = now + delay;
    ost_backoff backoff = {.bell = &own,
                           .crowding = &crowding,
                           .spin = 5 * OST_MICROSECOND,
                           .yield = 2 * OST_MILLISECOND};
    for (; now < due && !backoff.armed_at; now += POLL)
        ost_backoff_step(&backoff, false);
    if (now < due) {
        sleeps++;
        asleep += due - now;
        now = due + WAKE_UP;
    }
    return now - due;
}
