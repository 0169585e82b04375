/* Finding that ranks of one host wait for each other for good.
 *
 * It rests on what has been posted, never on who is slow: a rank is stuck only if each of its
 * threads waits for a call that a stuck rank has not made. */
#ifndef OST_DIAGNOSE_DEADLOCK_H
#define OST_DIAGNOSE_DEADLOCK_H

#include "bootstrap/peers.h"

/* If `own` is part of a deadlock, condemns all its calls, which then fail at their ranks' next
 * look. No lock is held. */
void ost_deadlock_search(ost_peers *peers, int32_t own, int64_t now);

#endif
