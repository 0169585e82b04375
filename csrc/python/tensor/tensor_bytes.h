/* _TensorBytes, for the C code that is given one. */
#ifndef OST_PYTHON_TENSOR_TENSOR_BYTES_H
#define OST_PYTHON_TENSOR_TENSOR_BYTES_H

#include "python/module.h"

#include "op/tensor.h"

/* Its memory, which lives as long as it does, and the stream on which that is ready. */
int ost_py_tensor_bytes_read(PyObject *object, ost_tensor *tensor, void **stream);

#endif
