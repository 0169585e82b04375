/* Tensors of any type on any device for `orthostrat bench`, which then needs no framework. */
#include "python/tensor/buffer.h"

#include "device/device.h"
#include "op/tensor.h"
#include "python/errors.h"
#include "python/tensor/redop.h"

static int read_dtype(const char *name, int size, ost_dtype *dtype)
{
    *dtype = ost_dtype_named(name, (uint32_t)size);
    if (dtype->type != OST_OPAQUE)
        return 0;
    PyErr_Format(PyExc_ValueError, "there is no type '%s' of %d bytes", name, size);
    return -1;
}

static PyObject *check_reduction(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    int size;
    PyObject *op;
    ost_dtype dtype;
    ost_redop redop;
    ost_error error;
    if (!PyArg_ParseTuple(args, "siO", &name, &size, &op) || read_dtype(name, size, &dtype) < 0 ||
        ost_py_read_redop(op, &redop) < 0 ||
        ost_py_check(ost_dtype_check_reduction(dtype, redop, &error), &error) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *new_buffer(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    int size, on_gpu, local_rank;
    Py_ssize_t count;
    ost_dtype dtype;
    if (!PyArg_ParseTuple(args, "sinpi", &name, &size, &count, &on_gpu, &local_rank) ||
        read_dtype(name, size, &dtype) < 0)
        return NULL;
    if (count < 0 || count > PY_SSIZE_T_MAX / size)
        return PyErr_NoMemory();
    int32_t device = on_gpu ? OST_ANY_DEVICE : OST_CPU;
    ost_error error;
    if (on_gpu && ost_py_check(ost_cuda_resolve_device(&device, local_rank, &error), &error) < 0)
        return NULL;
    return (PyObject *)ost_py_buffer_new(device, dtype.type, (size_t)count);
}

static PyObject *buffer_head(PyObject *Py_UNUSED(module), PyObject *args)
{
    ost_py_buffer *buffer;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "O!n", ost_py_Buffer, &buffer, &count))
        return NULL;
    if (count < 0 || count > buffer->count)
        return PyErr_Format(PyExc_ValueError, "%R has no first %zd elements", buffer, count);
    return ost_py_buffer_view(buffer, buffer->type, 0, (size_t)count);
}

static PyMethodDef functions[] = {
    {"_check_reduction", check_reduction, METH_VARARGS, NULL},
    {"_new_buffer", new_buffer, METH_VARARGS, NULL},
    {"_buffer_head", buffer_head, METH_VARARGS, NULL},
    {0},
};

int ost_py_add_bench(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
