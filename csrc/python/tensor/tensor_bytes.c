/* _TensorBytes: reads and writes a tensor of any framework, strides and device as bytes in C order.
 */
#include "python/tensor/tensor_bytes.h"

#include "checkpoint/packing.h"
#include "checkpoint/strided.h"
#include "device/device.h"
#include "op/convert.h"
#include "op/copying.h"
#include "python/errors.h"
#include "python/tensor/view.h"

/* It keeps only the used parts of an ost_tensor, as a checkpoint may borrow very many tensors. */
typedef struct {
    PyObject_HEAD
    char *data;
    size_t count;
    ost_dtype dtype;
    int32_t device, ndim;
    int64_t *dims; /* followed by the steps, unless it is contiguous */
    ost_py_hold hold;
    void *stream;
    bool is_held, is_written, contiguous;
} tensor_bytes;

static int keep(tensor_bytes *self, const ost_tensor *tensor)
{
    const size_t ndim = (size_t)tensor->ndim;
    if (!(self->dims = PyMem_New(int64_t, tensor->contiguous ? ndim : 2 * ndim))) {
        PyErr_NoMemory();
        return -1;
    }
    memcpy(self->dims, tensor->dims, ndim * sizeof(int64_t));
    if (!tensor->contiguous)
        memcpy(self->dims + ndim, tensor->steps, ndim * sizeof(int64_t));
    self->data = tensor->data;
    self->count = tensor->count;
    self->dtype = tensor->dtype;
    self->device = tensor->device;
    self->ndim = tensor->ndim;
    self->contiguous = tensor->contiguous;
    return 0;
}

static ost_tensor tensor_of(const tensor_bytes *self)
{
    ost_tensor tensor = {.data = self->data,
                         .count = self->count,
                         .dtype = self->dtype,
                         .device = self->device,
                         .contiguous = self->contiguous,
                         .ndim = self->ndim};
    const size_t ndim = (size_t)self->ndim;
    memcpy(tensor.dims, self->dims, ndim * sizeof(int64_t));
    if (!self->contiguous)
        memcpy(tensor.steps, self->dims + ndim, ndim * sizeof(int64_t));
    return tensor;
}

static const char *why_unusable(const ost_tensor *tensor, bool is_written)
{
    if (tensor->count == 0)
        return NULL;
    if (!tensor->data)
        return "it has no memory";
    if (is_written && tensor->readonly)
        return "it is read-only";
    if (is_written && ost_strided_may_alias(tensor))
        return "its elements may share memory, as in a broadcast view";
    return NULL;
}

static int borrow(tensor_bytes *self, PyObject *object, bool is_written)
{
    ost_tensor tensor;
    if (ost_py_view_borrow(object, NULL, &tensor, &self->hold) < 0)
        return -1;
    self->is_held = true;
    if (ost_py_view_pin(&self->hold) < 0)
        return -1;
    const char *reason = why_unusable(&tensor, is_written);
    if (reason) {
        PyErr_SetString(PyExc_ValueError, reason);
        return -1;
    }
    self->is_written = is_written;
    if (keep(self, &tensor) < 0)
        return -1;
    if (self->device == OST_CPU || self->count == 0)
        return 0;
    ost_error error;
    if (ost_py_check(ost_cuda_resolve_device(&self->device, 0, &error), &error) < 0)
        return -1;
    return ost_py_view_stream(&self->hold, self->device, &self->stream);
}

static PyObject *make(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *object;
    int is_written;
    if (!PyArg_ParseTuple(args, "Op", &object, &is_written))
        return NULL;
    PyObject *self = type->tp_alloc(type, 0);
    if (self && borrow((tensor_bytes *)self, object, is_written) < 0)
        Py_CLEAR(self);
    return self;
}

static void dealloc(PyObject *object)
{
    tensor_bytes *self = (tensor_bytes *)object;
    if (self->is_held)
        ost_py_view_release(&self->hold);
    PyMem_Free(self->dims);
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

int ost_py_tensor_bytes_read(PyObject *object, ost_tensor *tensor, void **stream)
{
    if (Py_TYPE(object)->tp_dealloc != dealloc) {
        PyErr_Format(PyExc_TypeError, "expected _TensorBytes, not %s", Py_TYPE(object)->tp_name);
        return -1;
    }
    *tensor = tensor_of((tensor_bytes *)object);
    *stream = ((tensor_bytes *)object)->stream;
    return 0;
}

static bool is_plain(const tensor_bytes *tensor)
{
    return tensor->device == OST_CPU && tensor->contiguous;
}

static int getbuffer(PyObject *object, Py_buffer *view, int flags)
{
    const tensor_bytes *tensor = (tensor_bytes *)object;
    if (!is_plain(tensor)) {
        view->obj = NULL;
        PyErr_SetString(PyExc_BufferError, "the tensor is not contiguous CPU memory");
        return -1;
    }
    return PyBuffer_FillInfo(view, object, tensor->data,
                             (Py_ssize_t)(tensor->count * tensor->dtype.size), !tensor->is_written,
                             flags);
}

/* Plain memory can be read where it lies, so a copy of this much is for later, not for the caches.
 */
enum { SNAPSHOT_BYTES = 64 << 10 };

static PyObject *read_or_write(const tensor_bytes *self, PyObject *args, bool is_write)
{
    Py_ssize_t start;
    Py_buffer packed;
    if (!PyArg_ParseTuple(args, is_write ? "ny*" : "nw*", &start, &packed))
        return NULL;
    const size_t size = self->dtype.size, count = size ? (size_t)packed.len / size : 0;
    ost_error error;
    ost_status status;
    if (start < 0 || count == 0 || (size_t)start + count > self->count ||
        (is_write && !self->is_written)) {
        status =
            ost_fail(&error, OST_ERR_VALUE, "the tensor has no such range of elements to copy");
    } else if (!is_write && is_plain(self) && packed.len >= SNAPSHOT_BYTES) {
        PyThreadState *saved = PyEval_SaveThread();
        ost_copy_past_caches(packed.buf, self->data + (size_t)start * size, count * size);
        PyEval_RestoreThread(saved);
        status = OST_OK;
    } else {
        const ost_tensor tensor = tensor_of(self);
        const ost_packed range = {(size_t)start, (size_t)start + count, packed.buf};
        PyThreadState *saved = PyEval_SaveThread();
        status = ost_packed_copy(&tensor, range, is_write, self->stream, &error);
        PyEval_RestoreThread(saved);
    }
    PyBuffer_Release(&packed);
    return ost_py_check(status, &error) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *read_into(PyObject *self, PyObject *args)
{
    return read_or_write((tensor_bytes *)self, args, false);
}

static PyObject *write_from(PyObject *self, PyObject *args)
{
    return read_or_write((tensor_bytes *)self, args, true);
}

static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(ost_dtype_name(((tensor_bytes *)self)->dtype).text);
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure))
{
    const tensor_bytes *tensor = (tensor_bytes *)self;
    PyObject *shape = PyTuple_New(tensor->ndim);
    for (int32_t k = 0; shape && k < tensor->ndim; k++) {
        PyObject *length = PyLong_FromLongLong(tensor->dims[k]);
        if (length)
            PyTuple_SET_ITEM(shape, k, length);
        else
            Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *get_is_plain(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(is_plain((tensor_bytes *)self));
}

static PyObject *get_address(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromVoidPtr(((tensor_bytes *)self)->data);
}

static PyObject *get_arrangement(PyObject *object, void *Py_UNUSED(closure))
{
    const tensor_bytes *self = (tensor_bytes *)object;
    const Py_ssize_t steps = self->contiguous ? 0 : self->ndim;
    return Py_BuildValue("iy#", self->device, (const char *)(self->dims + self->ndim),
                         steps * (Py_ssize_t)sizeof(int64_t));
}

/* An "O&" converter. */
static int read_float_type(PyObject *name, ost_dtype *dtype)
{
    for (ost_type type = OST_FLOAT16; PyUnicode_Check(name) && type <= OST_FLOAT64; type++) {
        *dtype = ost_dtype_of(type);
        if (PyUnicode_CompareWithASCIIString(name, ost_dtype_name(*dtype).text) == 0)
            return 1;
    }
    PyErr_Format(PyExc_ValueError, "there is no cast for %R", name);
    return 0;
}

static PyObject *cast(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer from, to;
    ost_dtype from_type, to_type;
    if (!PyArg_ParseTuple(args, "y*O&w*O&", &from, read_float_type, &from_type, &to,
                          read_float_type, &to_type))
        return NULL;
    const ost_conversion conversion = {.to = to.buf,
                                       .from = from.buf,
                                       .count = (size_t)from.len / from_type.size,
                                       .to_type = to_type.type,
                                       .from_type = from_type.type};
    const bool fits = conversion.count * to_type.size == (size_t)to.len;
    if (fits) {
        PyThreadState *saved = PyEval_SaveThread();
        ost_convert_all(&conversion, 1, 1);
        PyEval_RestoreThread(saved);
    } else {
        PyErr_SetString(PyExc_ValueError, "a cast needs equally many elements on each side");
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&to);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {{"_cast", cast, METH_VARARGS, NULL}, {0}};

static PyMethodDef methods[] = {
    {"read_into", read_into, METH_VARARGS,
     "read_into($self, start, packed, /)\n--\n\nFill a buffer with the elements from start on."},
    {"write_from", write_from, METH_VARARGS,
     "write_from($self, start, packed, /)\n--\n\nSet the elements from start on."},
    {0},
};

static PyGetSetDef attributes[] = {
    {"dtype", get_dtype, NULL, "The element type's name, such as 'float32'.", NULL},
    {"shape", get_shape, NULL, NULL, NULL},
    {"address", get_address, NULL, "That of its first element.", NULL},
    {"arrangement", get_arrangement, NULL, "Its device, and its steps as bytes.", NULL},
    {"is_plain", get_is_plain, NULL, "Whether it is contiguous CPU memory, and so a buffer.", NULL},
    {0},
};

int ost_py_add_tensor_bytes(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc, "_TensorBytes(tensor, is_written, /)\n--\n\nA tensor as bytes in C order."},
        {Py_tp_new, make},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, attributes},
        {Py_bf_getbuffer, getbuffer},
        {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat._core._TensorBytes",
                        .basicsize = sizeof(tensor_bytes),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
                        .slots = slots};
    return ost_py_add_type(module, &spec, NULL) ? PyModule_AddFunctions(module, functions) : -1;
}
