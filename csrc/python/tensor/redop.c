/* Reads a reduction from a name or from any framework's ReduceOp. */
#include "python/tensor/redop.h"

#include <strings.h>

/* Each reduction's interned name and its member of ReduceOp, to be found by pointer. */
static PyObject *names[OST_REDOP_COUNT], *members[OST_REDOP_COUNT];

static bool find_by_name(PyObject *name, ost_redop *redop)
{
    Py_ssize_t length;
    const char *text = PyUnicode_Check(name) ? PyUnicode_AsUTF8AndSize(name, &length) : NULL;
    if (!text || strlen(text) != (size_t)length)
        return false;
    if (strcasecmp(text, "product") == 0)
        text = "prod";
    for (*redop = 0; *redop < OST_REDOP_COUNT; ++*redop)
        if (strcasecmp(text, ost_redop_name(*redop)) == 0)
            return true;
    return false;
}

/* An instance of torch's ReduceOp keeps its enum member under `op`. */
static PyObject *name_of(PyObject *op)
{
    PyObject *name = PyObject_GetAttrString(op, "name");
    if (name)
        return name;
    PyErr_Clear();
    PyObject *inner = PyObject_GetAttrString(op, "op");
    name = inner ? PyObject_GetAttrString(inner, "name") : NULL;
    Py_XDECREF(inner);
    return name;
}

int ost_py_read_redop(PyObject *op, ost_redop *redop)
{
    for (*redop = 0; *redop < OST_REDOP_COUNT; ++*redop)
        if (op == names[*redop] || op == members[*redop])
            return 0;
    PyObject *name = PyUnicode_CheckExact(op) ? Py_NewRef(op) : name_of(op);
    PyErr_Clear();
    const bool found = find_by_name(name ? name : op, redop);
    Py_XDECREF(name);
    if (found)
        return 0;
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError,
                 "op must be 'sum', 'max', 'min', 'prod', 'avg', 'band', 'bor', 'bxor' or a "
                 "ReduceOp, not %R%s",
                 op,
                 PyLong_CheckExact(op) ? "; frameworks number their reductions differently" : "");
    return -1;
}

/* For translating to NCCL's reductions. */
static PyObject *reduction_name(PyObject *Py_UNUSED(module), PyObject *op)
{
    ost_redop redop;
    if (ost_py_read_redop(op, &redop) < 0)
        return NULL;
    if (ost_redop_is_bitwise(redop))
        return PyErr_Format(PyExc_ValueError, "NCCL lacks the reduction %U", names[redop]);
    return Py_NewRef(names[redop]);
}

static PyMethodDef functions[] = {{"_reduction_name", reduction_name, METH_O, NULL}, {0}};

int ost_py_add_redop(PyObject *module)
{
    for (ost_redop redop = 0; redop < OST_REDOP_COUNT; redop++)
        if (!(names[redop] = PyUnicode_InternFromString(ost_redop_name(redop))) ||
            !(members[redop] =
                  ost_py_call_helper("orthostrat._reduce_op", "ReduceOp", "(i)", (int)redop)))
            return -1;
    return PyModule_AddFunctions(module, functions);
}
