/* The `op` argument of the collectives that reduce. */
#ifndef OST_PYTHON_TENSOR_REDOP_H
#define OST_PYTHON_TENSOR_REDOP_H

#include "python/module.h"

#include "op/dtype.h"

/* Reads a name, or any enum by its member's name. A bare number is refused, as frameworks number
 * their reductions differently. */
int ost_py_read_redop(PyObject *op, ost_redop *redop);

#endif
