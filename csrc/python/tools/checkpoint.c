/* The checksums, reads and writes that orthostrat._checkpoint calls. */
#include "python/module.h"

#include <errno.h>
#include <fcntl.h>

#include "checkpoint/checksums.h"
#include "checkpoint/intersection.h"
#include "checkpoint/write.h"
#include "python/errors.h"

static PyObject *new_checksums(const Py_buffer *data)
{
    const size_t bytes = ost_checksum_count((size_t)data->len) * sizeof(uint32_t);
    return PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
}

static PyObject *checksums(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer data;
    int portable = false;
    if (!PyArg_ParseTuple(args, "y*|p", &data, &portable))
        return NULL;
    PyObject *sums = new_checksums(&data);
    if (sums) {
        PyThreadState *saved = PyEval_SaveThread();
        ost_checksums(data.buf, (size_t)data.len, portable, (uint32_t *)PyBytes_AS_STRING(sums));
        PyEval_RestoreThread(saved);
    }
    PyBuffer_Release(&data);
    return sums;
}

static PyObject *write_with_checksums(PyObject *Py_UNUSED(module), PyObject *args)
{
    int file;
    Py_ssize_t offset;
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "iny*", &file, &offset, &data))
        return NULL;
    PyObject *sums = new_checksums(&data);
    int failure = 0;
    if (sums) {
        PyThreadState *saved = PyEval_SaveThread();
        failure = ost_write_with_checksums(file, offset, data.buf, (size_t)data.len,
                                           (uint32_t *)PyBytes_AS_STRING(sums));
        PyEval_RestoreThread(saved);
    }
    PyBuffer_Release(&data);
    if (!failure)
        return sums;
    Py_DECREF(sums);
    errno = failure;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static int refuse(const char *what)
{
    PyErr_Format(PyExc_ValueError, "impossible %s", what);
    return -1;
}

/* Reads a (start, shape, first, last), and refuses one whose arithmetic could overflow. */
static int read_region(PyObject *given, int64_t element_bytes, ost_region *region)
{
    PyObject *start, *shape;
    if (!PyArg_Parse(given, "(O!O!nn)", &PyTuple_Type, &start, &PyTuple_Type, &shape,
                     &region->first, &region->last))
        return -1;
    if (PyTuple_GET_SIZE(shape) > OST_MAX_DIMS ||
        PyTuple_GET_SIZE(start) != PyTuple_GET_SIZE(shape))
        return refuse("number of dimensions");
    region->ndim = (int32_t)PyTuple_GET_SIZE(shape);
    int64_t bytes = element_bytes, end;
    for (int32_t k = 0; k < region->ndim; k++) {
        if (!PyArg_Parse(PyTuple_GET_ITEM(start, k), "n", &region->start[k]) ||
            !PyArg_Parse(PyTuple_GET_ITEM(shape, k), "n", &region->shape[k]))
            return -1;
        if (region->start[k] < 0 || region->shape[k] < 1 ||
            __builtin_add_overflow(region->start[k], region->shape[k], &end) ||
            __builtin_mul_overflow(bytes, region->shape[k], &bytes) || bytes > INT64_MAX / 4)
            return refuse("box");
    }
    return 0 <= region->first && region->first < region->last &&
                   region->last <= bytes / element_bytes
               ? 0
               : refuse("range");
}

static size_t bytes_of(const ost_region *region, int64_t element_bytes)
{
    return (size_t)((region->last - region->first) * element_bytes);
}

static PyObject *conclude(ost_read_result result)
{
    if (result.end == OST_READ_DONE)
        Py_RETURN_NONE;
    if (result.end == OST_READ_FAILED) {
        errno = result.error_number;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    return PyErr_Format(PyExc_ValueError,
                        result.end == OST_READ_DAMAGED
                            ? "the block at byte %zd does not match its checksum"
                            : "the file ends before byte %zd",
                        (Py_ssize_t)result.position);
}

/* Reads a (file, offset, checksums, element size, region) and a region. */
static int read_sides(PyObject *given, PyObject *wanted_region, ost_saved_part *part,
                      ost_region *wanted)
{
    PyObject *sums, *region;
    if (!PyArg_Parse(given, "(inSnO)", &part->file, &part->offset, &sums, &part->element_bytes,
                     &region))
        return -1;
    if (part->element_bytes < 1 || part->offset < 0 || part->offset > INT64_MAX / 4)
        return refuse("element size or offset");
    if (read_region(region, part->element_bytes, &part->region) < 0 ||
        read_region(wanted_region, part->element_bytes, wanted) < 0)
        return -1;
    if (wanted->ndim != part->region.ndim)
        return refuse("number of dimensions");
    const size_t blocks = ost_checksum_count(bytes_of(&part->region, part->element_bytes));
    if ((size_t)PyBytes_GET_SIZE(sums) != blocks * sizeof(uint32_t))
        return refuse("number of checksums");
    part->checksums = PyBytes_AS_STRING(sums);
    return 0;
}

static PyObject *read_intersection(PyObject *Py_UNUSED(module), PyObject *args)
{
    ost_saved_part part;
    ost_region wanted;
    PyObject *saved_part, *wanted_region, *target;
    Py_buffer into = {0};
    if (!PyArg_ParseTuple(args, "O!OO", &PyTuple_Type, &saved_part, &wanted_region, &target) ||
        read_sides(saved_part, wanted_region, &part, &wanted) < 0 ||
        (target != Py_None && PyObject_GetBuffer(target, &into, PyBUF_WRITABLE) < 0))
        return NULL;
    PyObject *outcome = NULL;
    if (into.obj && (size_t)into.len != bytes_of(&wanted, part.element_bytes)) {
        refuse("target");
    } else {
        PyThreadState *saved = PyEval_SaveThread();
        const ost_read_result result = ost_read_intersection(&part, &wanted, into.buf);
        PyEval_RestoreThread(saved);
        outcome = conclude(result);
    }
    PyBuffer_Release(&into);
    return outcome;
}

static PyObject *prefetch_intersection(PyObject *Py_UNUSED(module), PyObject *args)
{
    ost_saved_part part;
    ost_region wanted;
    PyObject *saved_part, *wanted_region;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &saved_part, &wanted_region) ||
        read_sides(saved_part, wanted_region, &part, &wanted) < 0)
        return NULL;
    PyThreadState *saved = PyEval_SaveThread();
    ost_prefetch_intersection(&part, &wanted);
    PyEval_RestoreThread(saved);
    Py_RETURN_NONE;
}

/* Only a hint: without a flag that waits, it leaves any error for fsync to report. */
static PyObject *start_writeback(PyObject *Py_UNUSED(module), PyObject *args)
{
    int file;
    Py_ssize_t offset, bytes;
    if (!PyArg_ParseTuple(args, "inn", &file, &offset, &bytes))
        return NULL;
    PyThreadState *saved = PyEval_SaveThread();
    sync_file_range(file, offset, bytes, SYNC_FILE_RANGE_WRITE);
    PyEval_RestoreThread(saved);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"_checksums", checksums, METH_VARARGS, NULL},
    {"_write_with_checksums", write_with_checksums, METH_VARARGS, NULL},
    {"_read_intersection", read_intersection, METH_VARARGS, NULL},
    {"_prefetch_intersection", prefetch_intersection, METH_VARARGS, NULL},
    {"_start_writeback", start_writeback, METH_VARARGS, NULL},
    {0},
};

int ost_py_add_checkpoint(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
