/* Group: a handle on the communicator of some ranks. */
#ifndef OST_PYTHON_GROUP_H
#define OST_PYTHON_GROUP_H

#include "python/module.h"

#include "core/ranks.h"

/* A new handle, in O(axes) for a strided set; nothing is sent. `members` is copied, in the order
 * given, and refused with StrategyError if it repeats a rank or leaves the job. `channel` and
 * `name` are str, or NULL for none. The name only labels the group in messages. */
PyObject *ost_py_group_new(const ost_ranks *members, PyObject *channel, PyObject *name);

#endif
