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

/* Describes a cycle of long waits that includes rank `own`, though some thread of its ranks is not
 * known to be waiting. It fails no call, and is true for only one caller in each cycle. */
bool ost_deadlock_suspect(ost_peers *peers, int32_t own, int64_t now, ost_error *suspicion);

#endif
