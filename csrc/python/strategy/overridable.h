/* Properties that Paddle's classes do not have. A subclass written for Paddle may use the same
 * names for attributes of its own, so assigning to one hides the property on that object. */
#ifndef OST_PYTHON_STRATEGY_OVERRIDABLE_H
#define OST_PYTHON_STRATEGY_OVERRIDABLE_H

#include "python/module.h"

typedef struct {
    const char *name;
    getter get;
    void *closure;
} ost_py_overridable;

PyObject *ost_py_overridable_get(PyObject *self, void *property);
int ost_py_overridable_set(PyObject *self, PyObject *value, void *property);

/* A PyGetSetDef, for a file-level table of a type whose objects have a __dict__. */
#define OST_PY_OVERRIDABLE(name, get, closure, doc)                                      \
    {                                                                                    \
        name, ost_py_overridable_get, ost_py_overridable_set, doc, &(ost_py_overridable) \
        {                                                                                \
            name, (getter)(get), closure                                                 \
        }                                                                                \
    }

#endif
