/* `with batch():` collects a thread's sends and receives, and posts them together at its end. */
#ifndef OST_PYTHON_COLLECTIVES_BATCH_H
#define OST_PYTHON_COLLECTIVES_BATCH_H

#include "python/collectives/work.h"

/* The open blocks of all threads. It spares the common case a look-up of thread-local storage. */
extern size_t ost_py_open_batches;
bool ost_py_batch_is_open_in_thread(void);

static inline bool ost_py_batch_is_open(void)
{
    return ost_py_open_batches > 0 && ost_py_batch_is_open_in_thread();
}

/* Whether this thread's open batch is an adapter's, of collectives on one device. */
bool ost_py_batch_takes_collectives(void);

/* Adds the work to this thread's open batch, which takes references of its own. With `sync`, the
 * batch waits at its end. */
int ost_py_batch_add(ost_py_work *const *works, size_t count, bool sync);

#endif
