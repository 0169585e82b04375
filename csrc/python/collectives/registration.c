#include "python/collectives/registration.h"

#include "device/device.h"
#include "python/collectives/connect.h"
#include "python/collectives/objects.h"
#include "python/errors.h"

/* A member's outcome: True, False, or the text of its error. NULL if it is interrupted. */
static PyObject *register_own(const ost_py_group *group, const ost_py_range *ranges, size_t count,
                              size_t *done)
{
    int result = ost_py_check_registration() < 0 ? -1 : 1;
    while (result == 1 && *done < count &&
           (result = ost_py_range_register(group->comm, ranges[*done], group->timeout)) == 1)
        ++*done;
    if (result >= 0)
        return PyBool_FromLong(result);
    if (!PyErr_ExceptionMatches(ost_py_BackendError) && !PyErr_ExceptionMatches(PyExc_MemoryError))
        return NULL;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *text = PyObject_Str(value);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return text;
}

static int read_outcomes(const ost_py_group *group, PyObject *outcomes)
{
    int result = 1;
    for (int32_t member = 0; member < PyList_GET_SIZE(outcomes); member++) {
        PyObject *outcome = PyList_GET_ITEM(outcomes, member);
        if (!PyBool_Check(outcome)) {
            PyErr_Format(ost_py_BackendError, "%R has registered no buffer, as on rank %d: %S",
                         group, ost_ranks_at(&group->comm->members, member), outcome);
            return -1;
        }
        result &= outcome == Py_True;
    }
    return result;
}

/* An exception that is already set stays. */
static int undo(const ost_py_group *group, const ost_py_range *ranges, size_t count)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int result = 0;
    for (size_t i = 0; result == 0 && i < count; i++)
        result = ost_py_range_deregister(group->comm, ranges[i].data, group->timeout);
    if (type)
        PyErr_Restore(type, value, traceback);
    return type ? -1 : result;
}

int ost_py_register(ost_py_group *group, int32_t device, const ost_py_range *ranges, size_t count)
{
    PyObject *index = PyLong_FromLong(device);
    const int connected =
        index ? ost_py_connect(&(ost_py_connection){.group = (PyObject *)group}, 1, index) : -1;
    Py_XDECREF(index);
    if (connected < 0)
        return -1;
    size_t done = 0;
    PyObject *own = register_own(group, ranges, count, &done);
    PyObject *outcomes = own ? ost_py_all_gather_object((PyObject *)group, own) : NULL;
    const int result = outcomes ? read_outcomes(group, outcomes) : -1;
    Py_XDECREF(own);
    Py_XDECREF(outcomes);
    return result == 1 ? 1 : undo(group, ranges, done);
}

static int read_group(PyObject *object, void *group)
{
    if (!ost_py_is_group(object)) {
        PyErr_Format(PyExc_TypeError, "%R is no Group", object);
        return 0;
    }
    *(PyObject **)group = object;
    return 1;
}

static PyObject *register_buffers(PyObject *Py_UNUSED(module), PyObject *args)
{
    ost_py_group *group;
    int device;
    PyObject *pairs;
    if (!PyArg_ParseTuple(args, "O&iO!", read_group, &group, &device, &PyTuple_Type, &pairs))
        return NULL;
    const size_t count = (size_t)PyTuple_GET_SIZE(pairs);
    ost_py_range *ranges = PyMem_Calloc(count + 1, sizeof *ranges);
    if (!ranges)
        return PyErr_NoMemory();
    int result = 0;
    for (size_t i = 0; result == 0 && i < count; i++) {
        unsigned long address, bytes;
        if (PyArg_Parse(PyTuple_GET_ITEM(pairs, (Py_ssize_t)i), "(kk)", &address, &bytes))
            ranges[i] = (ost_py_range){.data = (char *)address, .bytes = bytes};
        else
            result = -1;
    }
    if (result == 0)
        result = ost_py_register(group, device, ranges, count);
    PyMem_Free(ranges);
    return result < 0 ? NULL : PyBool_FromLong(result);
}

static PyObject *deregister_buffer(PyObject *Py_UNUSED(module), PyObject *args)
{
    ost_py_group *group;
    unsigned long address;
    if (!PyArg_ParseTuple(args, "O&k", read_group, &group, &address))
        return NULL;
    ost_comm *comm = group->comm;
    if (ost_job_is_inherited(comm->job))
        Py_RETURN_NONE;
    ost_comm_retain(comm);
    const int result = ost_py_range_deregister(comm, (char *)address, group->timeout);
    ost_comm_release(comm);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *check_registration(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    ost_error error;
    if (ost_py_check(ost_cuda_resolve_device(&(int32_t){0}, 0, &error), &error) < 0 ||
        ost_py_check_registration() < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"_register_buffers", register_buffers, METH_VARARGS, NULL},
    {"_deregister_buffer", deregister_buffer, METH_VARARGS, NULL},
    {"_check_registration", check_registration, METH_NOARGS, NULL},
    {0},
};

int ost_py_add_registration(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
