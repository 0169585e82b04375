/* Collectives of pickled objects: first the lengths, then the bytes. */
#ifndef OST_PYTHON_COLLECTIVES_OBJECTS_H
#define OST_PYTHON_COLLECTIVES_OBJECTS_H

#include "python/module.h"

PyObject *ost_py_broadcast_object(PyObject *group, PyObject *object, PyObject *root);
PyObject *ost_py_all_gather_object(PyObject *group, PyObject *object);

#endif
