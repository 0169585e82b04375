/* The getter and setter of properties that an instance can override. */
#include "python/strategy/overridable.h"

PyObject *ost_py_overridable_get(PyObject *self, void *property)
{
    const ost_py_overridable *known = property;
    PyObject *attributes = PyObject_GenericGetDict(self, NULL);
    if (!attributes)
        return NULL;
    PyObject *own = Py_XNewRef(PyDict_GetItemString(attributes, known->name));
    Py_DECREF(attributes);
    return own ? own : known->get(self, known->closure);
}

int ost_py_overridable_set(PyObject *self, PyObject *value, void *property)
{
    const char *name = ((const ost_py_overridable *)property)->name;
    PyObject *attributes = PyObject_GenericGetDict(self, NULL);
    if (!attributes)
        return -1;
    const int result = value ? PyDict_SetItemString(attributes, name, value)
                             : PyDict_DelItemString(attributes, name);
    Py_DECREF(attributes);
    if (result < 0 && PyErr_ExceptionMatches(PyExc_KeyError))
        PyErr_SetString(PyExc_AttributeError, name);
    return result;
}
