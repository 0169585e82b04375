/* Exposes the core's rule for choosing culprits, for disagreements that Python code finds. */
#include "python/errors.h"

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

static PyMethodDef functions[] = {{"_blame", blame, METH_O, NULL}, {0}};

int ost_py_add_blame(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
