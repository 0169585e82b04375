/* Calls on the host in a group that has no host back end: `barrier` and the object methods go
 * through the group's device, and tensors are refused. */
#ifndef OST_PYTHON_COLLECTIVES_STAGING_H
#define OST_PYTHON_COLLECTIVES_STAGING_H

#include "python/collectives/work.h"

/* Makes validated work on host memory into work on the device, or refuses it. */
int ost_py_stage(ost_py_work *work);

/* Launches staged work, waits for it and fetches its output. */
int ost_py_run_staged(ost_py_work *work);

#endif
