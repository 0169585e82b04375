/* Shows every call and every wait to a Python object, for `orthostrat check`. The object's methods
 * are described in orthostrat/_cli/check/tracer.py. Call these only while there is an observer. */
#ifndef OST_PYTHON_COLLECTIVES_OBSERVER_H
#define OST_PYTHON_COLLECTIVES_OBSERVER_H

#include "python/collectives/work.h"

/* NULL, except in a rank of `orthostrat check`. */
extern PyObject *ost_py_observer;

/* Unless one of these two fails, the same thread follows it with ost_py_observe_return. */

/* For work that is about to be posted together. The observer gets a task for each. */
int ost_py_observe_post(ost_py_work *const *works, size_t count, bool sync,
                        PyObject *(*new_task)(ost_py_work *const *works, size_t count));
int ost_py_observe_wait(ost_request *const *requests, size_t count);

/* `result` is that of the posting or the wait: 0, or -1 with an exception set. It is returned,
 * unless the observer itself fails. */
int ost_py_observe_return(int result);

#endif
