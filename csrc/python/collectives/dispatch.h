/* Posts validated work, and waits for it if the call is synchronous. */
#ifndef OST_PYTHON_COLLECTIVES_DISPATCH_H
#define OST_PYTHON_COLLECTIVES_DISPATCH_H

#include "python/collectives/work.h"

/* Posts all the work together, or none of it if any is refused. With `sync`, it waits for CPU work
 * and queues CUDA work on the caller's stream. */
int ost_py_dispatch(ost_py_work *const *works, size_t count, bool sync);

#endif
