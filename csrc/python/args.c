/* Parses fast-call arguments, integers and lists of ranks. */
#include "python/args.h"

#include "python/errors.h"

static int intern_names(ost_py_signature *signature)
{
    /* The first entry marks the signature as interned, so it is set last. */
    for (int i = OST_PY_MAX_PARAMETERS - 1; i >= 0; i--)
        if (signature->names[i] &&
            !(signature->interned[i] = PyUnicode_InternFromString(signature->names[i])))
            return -1;
    return 0;
}

static int find_keyword(const ost_py_signature *signature, PyObject *keyword)
{
    for (int i = 0; i < OST_PY_MAX_PARAMETERS; i++)
        if (signature->interned[i] == keyword)
            return i;
    for (int i = 0; i < OST_PY_MAX_PARAMETERS && signature->interned[i]; i++)
        if (PyUnicode_Compare(signature->interned[i], keyword) == 0)
            return i;
    return -1;
}

static int parse_keywords(ost_py_signature *signature, PyObject *const *args, PyObject *kwnames,
                          PyObject **values)
{
    if (!signature->interned[0] && intern_names(signature) < 0)
        return -1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(kwnames); i++) {
        PyObject *keyword = PyTuple_GET_ITEM(kwnames, i);
        const int index = find_keyword(signature, keyword);
        if (index < 0 || values[index]) {
            PyErr_Format(PyExc_TypeError, "%s() got %s argument '%U'", signature->function,
                         index < 0 ? "an unexpected keyword" : "multiple values for", keyword);
            return -1;
        }
        values[index] = args[i];
    }
    return 0;
}

int ost_py_parse(ost_py_signature *signature, PyObject *const *args, Py_ssize_t nargs,
                 PyObject *kwnames, PyObject *values[OST_PY_MAX_PARAMETERS])
{
    if (nargs > signature->positional) {
        PyErr_Format(PyExc_TypeError, "%s() takes at most %d positional argument%s (%zd given)",
                     signature->function, signature->positional,
                     signature->positional == 1 ? "" : "s", nargs);
        return -1;
    }
    for (int i = 0; i < OST_PY_MAX_PARAMETERS; i++)
        values[i] = i < nargs ? args[i] : NULL;
    if (kwnames && parse_keywords(signature, args + nargs, kwnames, values) < 0)
        return -1;
    for (Py_ssize_t i = nargs; i < signature->required; i++) {
        if (!values[i]) {
            PyErr_Format(PyExc_TypeError, "%s() missing required argument '%s'",
                         signature->function, signature->names[i]);
            return -1;
        }
    }
    return 0;
}

int ost_py_integer(PyObject *value, const char *what, int64_t *result)
{
    if (PyBool_Check(value) || !PyIndex_Check(value)) {
        PyErr_Format(PyExc_TypeError, "%s must be an integer, not %s", what,
                     Py_TYPE(value)->tp_name);
        return -1;
    }
    *result = PyNumber_AsSsize_t(value, NULL);
    return *result == -1 && PyErr_Occurred() ? -1 : 0;
}

int ost_py_require_order(PyObject *iterable, const char *what)
{
    if (!PyAnySet_Check(iterable) || PySet_GET_SIZE(iterable) < 2)
        return 0;
    PyErr_Format(PyExc_TypeError,
                 "%s must be in a definite order, which a %s does not have; pass a list", what,
                 Py_TYPE(iterable)->tp_name);
    return -1;
}

static int read_rank(PyObject *value, int32_t *rank)
{
    int64_t wide;
    if (ost_py_integer(value, "a rank", &wide) < 0)
        return -1;
    if (wide < 0 || wide >= INT32_MAX) {
        PyErr_Format(ost_py_StrategyError, "rank %S is outside the range 0 to 2**31 - 2", value);
        return -1;
    }
    *rank = (int32_t)wide;
    return 0;
}

static int read_rank_at(PyObject *range, long index, int32_t *rank)
{
    PyObject *key = PyLong_FromLong(index);
    PyObject *value = key ? PyObject_GetItem(range, key) : NULL;
    const int result = value ? read_rank(value, rank) : -1;
    Py_XDECREF(key);
    Py_XDECREF(value);
    return result;
}

static int ranks_from_range(PyObject *range, ost_ranks *ranks)
{
    if (!PyObject_IsTrue(range)) {
        *ranks = ost_ranks_range(0, 0);
        return 0;
    }
    int32_t first, last;
    if (read_rank_at(range, 0, &first) < 0 || read_rank_at(range, -1, &last) < 0)
        return -1;
    const int32_t size = (int32_t)PyObject_Size(range);
    const ost_stride step = {.extent = size, .stride = size > 1 ? (last - first) / (size - 1) : 1};
    *ranks = ost_ranks_strided(first, &step, 1);
    return 0;
}

int ost_py_ranks_from(PyObject *iterable, ost_ranks *ranks)
{
    if (PyRange_Check(iterable))
        return ranks_from_range(iterable, ranks);
    /* A tuple, because an item's __index__ could resize a list under us. */
    PyObject *items = PySequence_Tuple(iterable);
    if (!items)
        return -1;
    const Py_ssize_t size = PyTuple_GET_SIZE(items);
    int32_t *list = size <= INT32_MAX ? calloc((size_t)size + 1, sizeof *list) : NULL;
    int result = list ? 0 : (PyErr_NoMemory(), -1);
    for (Py_ssize_t i = 0; result == 0 && i < size; i++)
        result = read_rank(PyTuple_GET_ITEM(items, i), &list[i]);
    Py_DECREF(items);
    if (result == 0)
        *ranks = ost_ranks_adopt(list, (int32_t)size);
    else
        free(list);
    return result;
}

PyObject *ost_py_ranks_to_list(const ost_ranks *ranks)
{
    PyObject *list = PyList_New(ranks->size);
    for (int32_t i = 0; list && i < ranks->size; i++) {
        PyObject *rank = PyLong_FromLong(ost_ranks_at(ranks, i));
        if (rank)
            PyList_SET_ITEM(list, i, rank);
        else
            Py_CLEAR(list);
    }
    return list;
}

int32_t ost_py_number_key(PyObject *numbers, PyObject *key)
{
    PyObject *next = PyLong_FromSsize_t(PyDict_GET_SIZE(numbers));
    PyObject *number = next ? PyDict_SetDefault(numbers, key, next) : NULL;
    const int32_t result = number ? (int32_t)PyLong_AsLong(number) : -1;
    Py_XDECREF(next);
    return result;
}
