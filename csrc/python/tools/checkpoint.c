/* The checksums, reads and writes that orthostrat._checkpoint calls. */
#include "python/tools/checkpoint.h"

#include <errno.h>

#include "checkpoint/checksums.h"
#include "checkpoint/intersection.h"
#include "checkpoint/write.h"
#include "python/errors.h"

/* Signals are handled after each span. Less data than KEEPS_GIL_BYTES is processed with the GIL, as
 * getting it back from a busy thread takes milliseconds. */
enum { SPAN_BYTES = 8 << 20, KEEPS_GIL_BYTES = 256 << 10 };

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

static int refuse(const char *what)
{
    PyErr_Format(PyExc_ValueError, "impossible %s", what);
    return -1;
}

/* One pass over the data of some parts, which fingerprints each and may write it. */
typedef struct {
    uint64_t fingerprint; /* of the current part */
    size_t bytes_with_gil;
    ost_writer *writer; /* or NULL */
    uint32_t *sums;     /* room for `sums_left` more checksums, if there is a writer */
    size_t sums_left;
} pass;

static int raise_errno(int number)
{
    errno = number;
    PyErr_SetFromErrno(PyExc_OSError);
    return -1;
}

static int add_span(pass *self, const char *data, size_t bytes)
{
    const size_t count = ost_checksum_count(bytes);
    if (self->writer && count > self->sums_left)
        return refuse("number of checksums");
    self->bytes_with_gil += count * OST_CHECKSUM_BLOCK;
    const bool keeps_gil = self->writer ? ost_writer_has_room(self->writer, bytes)
                                        : self->bytes_with_gil < KEEPS_GIL_BYTES;
    PyThreadState *saved = keeps_gil ? NULL : PyEval_SaveThread();
    const int failure = self->writer ? ost_writer_append(self->writer, data, bytes, self->sums) : 0;
    if (!self->writer) {
        self->fingerprint = ost_fingerprint_data(self->fingerprint, data, bytes);
    } else if (!failure) {
        self->fingerprint = ost_fingerprint_sums(self->fingerprint, self->sums, count);
        self->sums += count;
        self->sums_left -= count;
    }
    if (keeps_gil)
        return 0;
    PyEval_RestoreThread(saved);
    self->bytes_with_gil = 0;
    return failure ? raise_errno(failure) : PyErr_CheckSignals();
}

static int add_buffer(pass *self, PyObject *buffer)
{
    Py_buffer data;
    if (PyObject_GetBuffer(buffer, &data, PyBUF_SIMPLE) < 0)
        return -1;
    int result = 0;
    for (Py_ssize_t at = 0; result == 0 && at < data.len; at += SPAN_BYTES)
        result = add_span(self, (char *)data.buf + at, (size_t)Py_MIN(data.len - at, SPAN_BYTES));
    PyBuffer_Release(&data);
    return result;
}

/* A part's data is a buffer, or an iterator of buffers of which all but the last are whole blocks.
 */
static int add_part(pass *self, PyObject *data)
{
    if (!PyIter_Check(data))
        return add_buffer(self, data);
    for (PyObject *chunk; (chunk = PyIter_Next(data));) {
        const int result = add_buffer(self, chunk);
        Py_DECREF(chunk);
        if (result < 0)
            return -1;
    }
    return PyErr_Occurred() ? -1 : 0;
}

/* Returns the list of the parts' fingerprints. */
static PyObject *add_parts(pass *self, PyObject *parts)
{
    PyObject *iterator = PyObject_GetIter(parts);
    PyObject *found = iterator ? PyList_New(0) : NULL;
    for (PyObject *data; found && (data = PyIter_Next(iterator));) {
        self->fingerprint = 0;
        PyObject *number =
            add_part(self, data) < 0 ? NULL : PyLong_FromUnsignedLongLong(self->fingerprint);
        if (!number || PyList_Append(found, number) < 0)
            Py_CLEAR(found);
        Py_XDECREF(number);
        Py_DECREF(data);
    }
    Py_XDECREF(iterator);
    if (PyErr_Occurred())
        Py_CLEAR(found);
    return found;
}

static PyObject *fingerprints(PyObject *Py_UNUSED(module), PyObject *parts)
{
    return add_parts(&(pass){0}, parts);
}

static PyObject *write_parts(PyObject *Py_UNUSED(module), PyObject *args)
{
    ost_writer writer = {0};
    PyObject *parts;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "inOn", &writer.file, &writer.offset, &parts, &count))
        return NULL;
    if (count < 0 || count > PY_SSIZE_T_MAX / 8 || writer.offset < 0) {
        refuse("offset or number of checksums");
        return NULL;
    }
    PyObject *sums = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(uint32_t));
    if (!sums || !(writer.window = malloc(OST_WRITE_WINDOW))) {
        Py_XDECREF(sums);
        return PyErr_NoMemory();
    }
    pass writing = {
        .writer = &writer, .sums = (uint32_t *)PyBytes_AS_STRING(sums), .sums_left = (size_t)count};
    PyObject *found = add_parts(&writing, parts), *outcome = NULL;
    if (found) {
        PyThreadState *saved = PyEval_SaveThread();
        const int failure = ost_writer_flush(&writer);
        PyEval_RestoreThread(saved);
        if (failure)
            raise_errno(failure);
        else if (writing.sums_left)
            refuse("number of checksums");
        else
            outcome = PyTuple_Pack(2, sums, found);
    }
    free(writer.window);
    Py_XDECREF(found);
    Py_DECREF(sums);
    return outcome;
}

int ost_py_read_region(PyObject *given, int64_t element_bytes, ost_region *region)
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

static PyObject *intersect(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *one, *other;
    ost_region a, b, common;
    if (!PyArg_ParseTuple(args, "OO", &one, &other) || ost_py_read_region(one, 1, &a) < 0 ||
        ost_py_read_region(other, 1, &b) < 0)
        return NULL;
    return PyBool_FromLong(ost_regions_intersect(&a, &b, &common));
}

/* Returns None, or the number of a part that is damaged and the reason. */
static PyObject *conclude(ost_read_result result)
{
    if (result.end == OST_READ_DONE)
        Py_RETURN_NONE;
    if (result.end == OST_READ_FAILED) {
        raise_errno(result.error_number);
        return NULL;
    }
    return Py_BuildValue(
        "nN", (Py_ssize_t)result.part,
        PyUnicode_FromFormat(result.end == OST_READ_DAMAGED
                                 ? "the block at byte %zd does not match its checksum"
                                 : "the file ends before byte %zd",
                             (Py_ssize_t)result.position));
}

/* Reads a (file, offsets, checksums, element size, region) and a region. The offsets are bytes that
 * hold an int64 for each part. The checksums are empty if the file has none. */
static int read_sides(PyObject *given, PyObject *wanted_region, ost_saved_parts *parts,
                      ost_region *wanted)
{
    PyObject *offsets, *sums, *region;
    if (!PyArg_Parse(given, "(iSSnO)", &parts->file, &offsets, &sums, &parts->element_bytes,
                     &region))
        return -1;
    parts->count = (size_t)PyBytes_GET_SIZE(offsets) / sizeof(int64_t);
    parts->offsets = (const int64_t *)PyBytes_AS_STRING(offsets);
    for (size_t i = 0; i < parts->count; i++)
        if (parts->offsets[i] < 0 || parts->offsets[i] > INT64_MAX / 4)
            return refuse("offset");
    if (parts->element_bytes < 1 || parts->count == 0)
        return refuse("element size or number of parts");
    if (ost_py_read_region(region, parts->element_bytes, &parts->region) < 0 ||
        ost_py_read_region(wanted_region, parts->element_bytes, wanted) < 0)
        return -1;
    if (wanted->ndim != parts->region.ndim)
        return refuse("number of dimensions");
    const size_t blocks = ost_checksum_count(bytes_of(&parts->region, parts->element_bytes));
    const size_t sum_bytes = (size_t)PyBytes_GET_SIZE(sums);
    if (sum_bytes && sum_bytes / parts->count != blocks * sizeof(uint32_t))
        return refuse("number of checksums");
    parts->checksums = sum_bytes ? PyBytes_AS_STRING(sums) : NULL;
    return 0;
}

static PyObject *read_into(const ost_saved_parts *parts, const ost_region *wanted,
                           char *const *into)
{
    PyThreadState *saved = PyEval_SaveThread();
    const ost_read_result result = ost_read_intersections(parts, wanted, into);
    PyEval_RestoreThread(saved);
    return conclude(result);
}

static int borrow_target(PyObject *targets, size_t number, size_t bytes, Py_buffer *view)
{
    PyObject *target = PySequence_GetItem(targets, (Py_ssize_t)number);
    const int result = target ? PyObject_GetBuffer(target, view, PyBUF_WRITABLE) : -1;
    Py_XDECREF(target);
    if (result < 0 || (size_t)view->len == bytes)
        return result;
    PyBuffer_Release(view);
    return refuse("target");
}

static PyObject *read_intersections(PyObject *Py_UNUSED(module), PyObject *args)
{
    ost_saved_parts parts;
    ost_region wanted;
    PyObject *saved_parts, *wanted_region, *targets;
    if (!PyArg_ParseTuple(args, "O!OO", &PyTuple_Type, &saved_parts, &wanted_region, &targets) ||
        read_sides(saved_parts, wanted_region, &parts, &wanted) < 0)
        return NULL;
    if (targets == Py_None)
        return read_into(&parts, &wanted, NULL);
    Py_buffer *views = PyMem_New(Py_buffer, parts.count);
    char **into = PyMem_New(char *, parts.count);
    const size_t bytes = bytes_of(&wanted, parts.element_bytes);
    size_t held = 0;
    if (!views || !into)
        PyErr_NoMemory();
    else
        for (; held < parts.count && borrow_target(targets, held, bytes, &views[held]) == 0; held++)
            into[held] = views[held].buf;
    PyObject *outcome = held == parts.count ? read_into(&parts, &wanted, into) : NULL;
    while (held)
        PyBuffer_Release(&views[--held]);
    PyMem_Free(views);
    PyMem_Free((void *)into);
    return outcome;
}

static PyObject *prefetch_intersections(PyObject *Py_UNUSED(module), PyObject *args)
{
    ost_saved_parts parts;
    ost_region wanted;
    PyObject *saved_parts, *wanted_region;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &saved_parts, &wanted_region) ||
        read_sides(saved_parts, wanted_region, &parts, &wanted) < 0)
        return NULL;
    PyThreadState *saved = PyEval_SaveThread();
    ost_prefetch_intersections(&parts, &wanted);
    PyEval_RestoreThread(saved);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"_checksums", checksums, METH_VARARGS, NULL},
    {"_fingerprints", fingerprints, METH_O, NULL},
    {"_write_parts", write_parts, METH_VARARGS, NULL},
    {"_intersect", intersect, METH_VARARGS, NULL},
    {"_read_intersections", read_intersections, METH_VARARGS, NULL},
    {"_prefetch_intersections", prefetch_intersections, METH_VARARGS, NULL},
    {0},
};

int ost_py_add_checkpoint(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
