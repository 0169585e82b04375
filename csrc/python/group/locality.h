/* What depends on whether a group's members are on one host: its backend, and a warning. */
#ifndef OST_PYTHON_GROUP_LOCALITY_H
#define OST_PYTHON_GROUP_LOCALITY_H

#include "python/group/group.h"

/* The name of the backend for tensors on `device`. It may wait for members to join the job. */
PyObject *ost_py_name_backend(ost_py_group *group, int32_t device);

/* The name of a request's backend as far as it is known without waiting, for the log. */
const char *ost_py_guess_backend(const ost_request *request);

/* For a communicator that should stay on one host: once its locality is known, warns if it does
 * not. */
int ost_py_check_locality(const ost_py_group *group);

/* Raises the ValueError for a CPU tensor in a group that has no CPU backend. */
void ost_py_refuse_host_tensors(const ost_comm *comm);

#endif
