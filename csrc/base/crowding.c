#include "base/crowding.h"

#include <sched.h>

#include "base/clock.h"

/* Less than any time slice. A peer that keeps the core this long makes a wake-up's cost small. */
static const int64_t COSTLY_YIELD = 500 * OST_MICROSECOND;
/* Trying again costs a time slice, which is under 1% of this. */
static const int64_t LONGEST_PAUSE = OST_SECOND;
/* On a shared core, sleeping makes small calls three times slower, and a costly yield may only have
 * gone to a peer that computes. A few time slices still bound what a busy process gains. */
static const int64_t LONGEST_SHARED_PAUSE = 16 * OST_MILLISECOND;
/* Beside a busy process, a costly yield comes within this many. */
enum { FEW_YIELDS = 64, GROWTH = 8 };

#define LOAD(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define STORE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

void ost_crowding_add_peer(ost_crowding *crowding, const ost_bell *bell)
{
    if (crowding->peer_count < OST_MAX_HOST_RANKS) {
        crowding->peers[crowding->peer_count] = bell;
        crowding->peer_count++;
    }
}

bool ost_crowding_update(ost_crowding *crowding, ost_bell *own)
{
    const int32_t core = sched_getcpu() + 1;
    /* Peers read this cache line at every call. */
    if (LOAD(own->core) != core)
        STORE(own->core, core);
    /* If the core is unknown, it is 0 for all. They then yield, which is the safer mistake. */
    bool is_shared = false;
    for (int32_t i = crowding->peer_count; !is_shared && i-- > 0;)
        is_shared =
            LOAD(crowding->peers[i]->core) == core && !ost_bell_is_armed(crowding->peers[i]);
    STORE(crowding->shares_core, is_shared);
    return is_shared;
}

/* One costly yield, as after a page fault or an interrupt, pauses them only briefly. */
bool ost_crowding_try_yield(ost_crowding *crowding, int64_t now)
{
    const int64_t longest = LOAD(crowding->shares_core) ? LONGEST_SHARED_PAUSE : LONGEST_PAUSE;
    const int64_t paused_for = now - LOAD(crowding->paused_at);
    if (paused_for < LOAD(crowding->pause) && paused_for < longest)
        return false;
    sched_yield();
    const int64_t cost = ost_now() - now;
    const int32_t cheap = LOAD(crowding->cheap_yields);
    if (cost < COSTLY_YIELD) {
        STORE(crowding->cheap_yields, cheap + (cheap < FEW_YIELDS));
        return true;
    }
    const int64_t grown = cheap < FEW_YIELDS ? GROWTH * LOAD(crowding->pause) : 0;
    const int64_t pause = grown < COSTLY_YIELD ? COSTLY_YIELD : grown < longest ? grown : longest;
    STORE(crowding->cheap_yields, 0);
    STORE(crowding->pause, pause);
    STORE(crowding->paused_at, now + cost);
    return true;
}
