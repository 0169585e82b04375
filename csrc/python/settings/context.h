/* The state of a ParallelContext, which groups and the training classes read. Its Python type is in
 * python/context. */
#ifndef OST_PYTHON_SETTINGS_CONTEXT_H
#define OST_PYTHON_SETTINGS_CONTEXT_H

#include "python/settings/settings.h"

#include "comm/request.h"

/* A context cannot be part of a reference cycle, so its holders need not report it to the
 * collector. */
typedef struct ost_py_context {
    PyObject_HEAD
    ost_py_settings settings;
    PyObject *group_fusions; /* a dict from a group's name to (indices, percentages), one empty */
    ost_ordering ordering;   /* communi_parallel_mode, as every call reads it */
} ost_py_context;

/* The context that `context=None` means. It lives as long as the process. */
extern ost_py_context *ost_py_process_context;

/* Sets one setting, or unsets it if `value` is NULL. */
int ost_py_context_set(ost_py_context *context, ost_setting setting, PyObject *value);

PyObject *ost_py_context_get(ost_py_context *context, ost_setting setting);
/* `settings` is a dict or NULL. If any entry is refused, nothing changes. */
int ost_py_context_update(ost_py_context *context, PyObject *settings, bool against_job);
/* `names` is a tuple; if it is empty, everything is reset. */
int ost_py_context_reset(ost_py_context *context, PyObject *names);
/* A dict of the settings that are set. */
PyObject *ost_py_context_given(ost_py_context *context);

#endif
