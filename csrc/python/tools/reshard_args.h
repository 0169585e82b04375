/* Reads the families and the tensors that orthostrat._checkpoint.reshard passes to C. */
#ifndef OST_PYTHON_TOOLS_RESHARD_ARGS_H
#define OST_PYTHON_TOOLS_RESHARD_ARGS_H

#include "python/module.h"

#include "checkpoint/reshard/tensors.h"

/* Adds a (number of tensors, source, target) to the plan. Each side is ((type's name, its
 * size), first tensor, parts), and each part is (region, holders). */
int ost_py_reshard_add_family(ost_reshard_plan *plan, PyObject *given);

/* Reads a tuple of (_TensorBytes, offset, first, last, shape), which must outlive `tensors`. Free
 * them even after a failure. */
int ost_py_reshard_read_tensors(PyObject *given, ost_side side, ost_reshard_tensors *tensors);
void ost_py_reshard_free_tensors(ost_reshard_tensors *tensors);

#endif
