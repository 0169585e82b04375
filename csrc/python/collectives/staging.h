/* CPU calls in a joined group, which has no CPU backend. `barrier` and the object methods are
 * staged through the group's device, and CPU tensors are refused. */
#ifndef OST_PYTHON_COLLECTIVES_STAGING_H
#define OST_PYTHON_COLLECTIVES_STAGING_H

#include "python/collectives/work.h"

/* Turns validated work on CPU memory into work on the device, or refuses it. */
int ost_py_stage(ost_py_work *work);

/* Launches staged work, waits for it and fetches its output. */
int ost_py_run_staged(ost_py_work *work);

#endif
