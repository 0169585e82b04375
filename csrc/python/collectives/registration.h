/* Registers buffers with a group's NCCL communicator, on all members or on none. */
#ifndef OST_PYTHON_COLLECTIVES_REGISTRATION_H
#define OST_PYTHON_COLLECTIVES_REGISTRATION_H

#include "python/backends/nccl_memory.h"
#include "python/group/group.h"

/* All members call it, each with its own ranges, and it connects them on `device`. Returns 1 if all
 * have registered theirs, and 0 if NCCL's settings forbid that on some. A failure on one member
 * raises on all. Unless it returns 1, none of the ranges stays registered. */
int ost_py_register(ost_py_group *group, int32_t device, const ost_py_range *ranges, size_t count);

#endif
