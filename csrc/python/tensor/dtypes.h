/* Element types as each tensor protocol spells them. */
#ifndef OST_PYTHON_TENSOR_DTYPES_H
#define OST_PYTHON_TENSOR_DTYPES_H

#include "python/module.h"

#include "op/dtype.h"
#include "python/tensor/dlpack.h"

/* Each refuses, with ValueError, elements that are pointers or are not whole bytes. */
int ost_py_dtype_from_format(const char *format, Py_ssize_t size, ost_dtype *dtype);
int ost_py_dtype_from_dlpack(ost_dl_dtype given, ost_dtype *dtype);
int ost_py_dtype_from_numpy(PyObject *descriptor, ost_dtype *dtype);

#endif
