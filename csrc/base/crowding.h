/* Who else wants this rank's core, which decides whether a wait should spin, yield or sleep.
 *
 * A yield is the fastest hand-over to a rank on the same core, and costs little on a free core. But
 * a busy process that is no rank keeps the core for a whole time slice, which is milliseconds.
 * Affinity masks show neither case: bound ranks look crowded, and free ranks may still share a
 * core. So ranks publish the core on which they last waited, and time their yields.
 *
 * Any thread may call. The fields are hints, so updates may race. */
#ifndef OST_BASE_CROWDING_H
#define OST_BASE_CROWDING_H

#include <stdbool.h>

#include "base/bell.h"

enum { OST_MAX_HOST_RANKS = 1024 };

/* A zeroed one knows of no peer. */
typedef struct {
    _Atomic bool shares_core;         /* what ost_crowding_update found last */
    _Atomic int32_t cheap_yields;     /* since the last costly one */
    _Atomic int64_t pause, paused_at; /* of yielding */
    _Atomic int32_t peer_count;
    const ost_bell *peers[OST_MAX_HOST_RANKS];
} ost_crowding;

/* The bell must stay mapped. Only one thread may add at a time. */
void ost_crowding_add_peer(ost_crowding *crowding, const ost_bell *bell);

/* Publishes this thread's core, and returns whether a peer that is not asleep last waited there. */
bool ost_crowding_update(ost_crowding *crowding, ost_bell *own);

/* Yields, unless yields have lately been costly. Returns whether it did. */
bool ost_crowding_try_yield(ost_crowding *crowding, int64_t now);

#endif
