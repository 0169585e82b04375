/* Exposes the core's rules for finding who is at fault, and in which call, to Python code. */
#include "python/errors.h"

#include "diagnose/parting.h"
#include "op/blame.h"
#include "python/args.h"

static ost_vote vote_of(const void *votes, int32_t member)
{
    return ((const ost_vote *)votes)[member];
}

/* Numbers the distinct values. */
static int read_votes(PyObject *by_rank, ost_vote *votes)
{
    PyObject *numbers = PyDict_New(), *rank, *value;
    for (Py_ssize_t at = 0; numbers && PyDict_Next(by_rank, &at, &rank, &value); votes++) {
        const int32_t number = ost_py_number_key(numbers, value);
        if (number >= 0 && PyArg_Parse(rank, "i", &votes->rank))
            votes->value = (uint64_t)number;
        else
            Py_CLEAR(numbers);
    }
    Py_XDECREF(numbers);
    return numbers ? 0 : -1;
}

static PyObject *blame(PyObject *Py_UNUSED(module), PyObject *given)
{
    /* A copy, which no value's __hash__ can change. */
    PyObject *by_rank = PyObject_CallOneArg((PyObject *)&PyDict_Type, given);
    if (!by_rank)
        return NULL;
    const Py_ssize_t size = PyDict_GET_SIZE(by_rank);
    ost_vote *votes = PyMem_Calloc((size_t)size, sizeof *votes);
    PyObject *culprits = votes ? NULL : PyErr_NoMemory();
    if (votes && read_votes(by_rank, votes) == 0) {
        ost_error error;
        ost_blame_minority((int32_t)size, vote_of, votes, &error);
        culprits = ost_py_list_culprits(&error);
    }
    PyMem_Free(votes);
    Py_DECREF(by_rank);
    return culprits;
}

/* The caller frees the series' calls, even after a failure. */
static int read_series(PyObject *given, ost_call_series *series)
{
    unsigned long long first, site, signature;
    PyObject *calls;
    if (!PyArg_Parse(given, "(KO!)", &first, &PyList_Type, &calls))
        return -1;
    ost_call_key *keys = PyMem_Calloc((size_t)PyList_GET_SIZE(calls), sizeof *keys);
    if (!keys) {
        PyErr_NoMemory();
        return -1;
    }
    *series = (ost_call_series){.first = first, .calls = keys};
    for (Py_ssize_t i = 0, count = PyList_GET_SIZE(calls); i < count; i++) {
        PyObject *call = PyList_GetItem(calls, i);
        if (!call || !PyArg_Parse(call, "(KK)", &site, &signature))
            return -1;
        keys[series->count++] = (ost_call_key){site, signature};
    }
    return 0;
}

static PyObject *find_parting(PyObject *Py_UNUSED(module), PyObject *given)
{
    PyObject *members = PySequence_Tuple(given);
    if (!members)
        return NULL;
    const size_t size = (size_t)PyTuple_GET_SIZE(members);
    ost_call_series *series = PyMem_Calloc(size, sizeof *series);
    size_t read = 0;
    while (series && read < size &&
           read_series(PyTuple_GET_ITEM(members, (Py_ssize_t)read), &series[read]) == 0)
        read++;
    ost_parting parting;
    PyObject *result = series ? NULL : PyErr_NoMemory();
    if (series && read == size)
        result = ost_parting_find(series, size, &parting)
                     ? Py_BuildValue("(KN)", (unsigned long long)parting.number,
                                     PyBool_FromLong(parting.may_be_earlier))
                     : Py_NewRef(Py_None);
    for (size_t i = 0; series && i < size; i++)
        PyMem_Free((void *)series[i].calls);
    PyMem_Free(series);
    Py_DECREF(members);
    return result;
}

static PyMethodDef functions[] = {
    {"_blame", blame, METH_O, NULL},
    {"_find_parting", find_parting, METH_O, NULL},
    {0},
};

int ost_py_add_blame(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
