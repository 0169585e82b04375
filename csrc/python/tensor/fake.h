/* Asks Python whether a call's tensors are fake, under `orthostrat check --fake-tensors`. */
#ifndef OST_PYTHON_TENSOR_FAKE_H
#define OST_PYTHON_TENSOR_FAKE_H

#include "python/module.h"

/* NULL unless tensors may be fake. */
extern PyObject *ost_py_fake_tensor_hook;

/* Needs the hook. Each side is a tensor, a list of them, or NULL. */
int ost_py_find_fake_tensors(PyObject *input, PyObject *output, bool *found);

#endif
