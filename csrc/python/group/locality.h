/* What follows from the hosts that a group's members are on. */
#ifndef OST_PYTHON_GROUP_LOCALITY_H
#define OST_PYTHON_GROUP_LOCALITY_H

#include "python/group/group.h"

/* The name of the back end for tensors on `device`. It may wait for members to join the job. */
PyObject *ost_py_name_backend(ost_py_group *group, int32_t device);

/* The same without waiting, for a log. */
const char *ost_py_guess_backend(const ost_request *request);

/* For a communicator that wants one host: warns, once its spread is known, if it spans more. */
int ost_py_check_placement(const ost_py_group *group);

/* Raises the ValueError for a host tensor. */
void ost_py_refuse_host_tensors(const ost_comm *comm);

#endif
