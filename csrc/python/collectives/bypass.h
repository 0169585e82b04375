/* Carries a barrier or an object on the control link, in place of the store.
 *
 * The call still waits in its group's lane, so it is recorded, timed out and diagnosed as any
 * other. backends/store/bypass.h decides whether it may bypass the store, which it does in these
 * sums:
 *
 * 1. Each member adds a hash of its call. If the hashes differ, the call goes through the store
 *    after all, which names the mismatch. A barrier ends here.
 * 2. The senders' bytes lie end to end, and each member adds its own among zeros.
 * 3. Each member adds another hash, which shows that none has aborted and sent garbage. */
#ifndef OST_PYTHON_COLLECTIVES_BYPASS_H
#define OST_PYTHON_COLLECTIVES_BYPASS_H

#include "python/collectives/work.h"

/* For a blocking call with no tensors: whether it would go through the store, and this thread could
 * carry it on a device. */
bool ost_py_may_bypass(const ost_py_work *work);

/* Runs such a call to its end, one way or the other. */
int ost_py_run_bypassing(ost_py_work *work);

#endif
