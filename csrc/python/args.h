/* Arguments of METH_FASTCALL | METH_KEYWORDS functions, and conversions that several share. */
#ifndef OST_PYTHON_ARGS_H
#define OST_PYTHON_ARGS_H

#include "python/module.h"

#include "layout/ranks.h"

enum { OST_PY_MAX_PARAMETERS = 8 };

/* Declare one as `static`, with `interned` left out. */
typedef struct {
    const char *function;
    const char *names[OST_PY_MAX_PARAMETERS];
    int required;   /* how many of the first names have no default */
    int positional; /* how many of the first names may be given by position */
    PyObject *interned[OST_PY_MAX_PARAMETERS];
} ost_py_signature;

/* Sets values[i] to a borrowed reference for names[i], or to NULL where it was not given. */
int ost_py_parse(ost_py_signature *signature, PyObject *const *args, Py_ssize_t nargs,
                 PyObject *kwnames, PyObject *values[OST_PY_MAX_PARAMETERS]);

static inline bool ost_py_given(PyObject *value)
{
    return value && value != Py_None;
}

/* The truth of `value`, or `otherwise` if it is NULL. */
static inline int ost_py_flag(PyObject *value, bool otherwise)
{
    return value ? PyObject_IsTrue(value) : otherwise;
}

/* Reads any integer, NumPy's too. One beyond 64 bits saturates, which range checks then refuse.
 * `what` names the argument in the TypeError. */
int ost_py_integer(PyObject *value, const char *what, int64_t *result);

/* A TypeError that names `what` if it is a set of several entries. The order of a set follows
 * hashes and addresses, which differ between ranks. */
int ost_py_require_order(PyObject *iterable, const char *what);

/* Reads an iterable of ranks, a `range` in O(1). The caller frees the result. It refuses what
 * cannot be a rank of any job; ost_ranks_check looks for repeats and ranks outside this one. */
int ost_py_ranks_from(PyObject *iterable, ost_ranks *ranks);
PyObject *ost_py_ranks_to_list(const ost_ranks *ranks);

/* Numbers distinct keys from 0 in order of appearance. Returns the number of `key`, and adds it to
 * the dict `numbers` if it is new. */
int32_t ost_py_number_key(PyObject *numbers, PyObject *key);

#endif
