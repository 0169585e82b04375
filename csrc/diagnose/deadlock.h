/* The deadlock detector for the ranks of one host.
 *
 * It relies on which calls have been posted, never on who is slow: a rank is stuck only if each of
 * its threads waits for a call that a stuck rank has not made. */
#ifndef OST_DIAGNOSE_DEADLOCK_H
#define OST_DIAGNOSE_DEADLOCK_H

#include "bootstrap/peers.h"

/* If rank `own` is part of a deadlock, marks every call in that deadlock. Each call then fails when
 * its rank next polls it. No lock is held. */
void ost_deadlock_search(ost_peers *peers, int32_t own, int64_t now);

#endif
