/* The gradient fusion lists of a context: the general ones, and those of named groups. */
#ifndef OST_PYTHON_CONTEXT_FUSION_H
#define OST_PYTHON_CONTEXT_FUSION_H

#include "python/settings/context.h"

/* `setting` is one of the two lists, and `group` a name, a Group, or NULL for the general one. */
int ost_py_context_set_fusion(ost_py_context *context, ost_setting setting, PyObject *list,
                              PyObject *group);
/* Returns the (indices, percentages, cap_bytes) that apply to `group`. */
PyObject *ost_py_context_fusion(ost_py_context *context, PyObject *group);

#endif
