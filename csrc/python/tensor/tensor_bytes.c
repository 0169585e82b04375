/* _TensorBytes: reads and writes a tensor of any framework, strides and device as bytes in C order.
 */
#include "python/module.h"

#include "checkpoint/strided.h"
#include "device/copies.h"
#include "device/device.h"
#include "python/errors.h"
#include "python/tensor/view.h"

typedef struct {
    PyObject_HEAD
    ost_tensor tensor;
    ost_py_hold hold;
    void *stream;
    bool is_held;
} tensor_bytes;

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
    ost_tensor *tensor = &self->tensor;
    if (ost_py_view_borrow(object, NULL, tensor, &self->hold) < 0)
        return -1;
    self->is_held = true;
    if (ost_py_view_pin(&self->hold) < 0)
        return -1;
    const char *reason = why_unusable(tensor, is_written);
    if (reason) {
        PyErr_SetString(PyExc_ValueError, reason);
        return -1;
    }
    tensor->readonly = !is_written;
    if (tensor->device == OST_CPU || tensor->count == 0)
        return 0;
    ost_error error;
    if (ost_py_check(ost_cuda_resolve_device(&tensor->device, 0, &error), &error) < 0)
        return -1;
    return ost_py_view_stream(&self->hold, tensor->device, &self->stream);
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
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

static bool is_plain(const ost_tensor *tensor)
{
    return tensor->device == OST_CPU && tensor->contiguous;
}

static int getbuffer(PyObject *object, Py_buffer *view, int flags)
{
    const ost_tensor *tensor = &((tensor_bytes *)object)->tensor;
    if (!is_plain(tensor)) {
        view->obj = NULL;
        PyErr_SetString(PyExc_BufferError, "the tensor is not contiguous CPU memory");
        return -1;
    }
    return PyBuffer_FillInfo(view, object, tensor->data,
                             (Py_ssize_t)(tensor->count * tensor->dtype.size), tensor->readonly,
                             flags);
}

static void copy_on_host(const ost_tensor *tensor, size_t start, size_t stop, char *extent_data,
                         char *packed, bool is_write)
{
    if (is_write)
        ost_strided_unpack(tensor, start, stop, extent_data, packed);
    else
        ost_strided_pack(tensor, start, stop, extent_data, packed);
}

/* Other tensors may use the memory between the view's elements, so only the elements are
 * written. */
static ost_status upload_elements(const tensor_bytes *self, char *memory, const char *extent_data,
                                  ost_error *error)
{
    const int32_t device = self->tensor.device;
    const ost_planes planes = ost_strided_planes(&self->tensor);
    for (size_t number = 0; number < planes.count; number++) {
        const size_t at = ost_planes_offset(&planes, number);
        OST_TRY(planes.pitch
                    ? ost_cuda_upload_rows(device, memory + at, extent_data + at, planes.width,
                                           planes.pitch, planes.height, self->stream, error)
                    : ost_cuda_upload(device, memory + at, extent_data + at, planes.width,
                                      self->stream, error));
    }
    return OST_OK;
}

static ost_status copy(const tensor_bytes *self, size_t start, size_t stop, char *packed,
                       bool is_write, ost_error *error)
{
    const ost_tensor *tensor = &self->tensor;
    const ost_byte_range extent = ost_strided_extent(tensor, start, stop);
    char *memory = tensor->data + extent.first;
    if (tensor->device == OST_CPU) {
        copy_on_host(tensor, start, stop, memory, packed, is_write);
        return OST_OK;
    }
    const int32_t device = tensor->device;
    if (tensor->contiguous)
        return is_write
                   ? ost_cuda_upload(device, memory, packed, extent.bytes, self->stream, error)
                   : ost_cuda_download(device, packed, memory, extent.bytes, self->stream, error);
    /* One copy of all that the view spans is far faster than one for each of its rows. */
    char *extent_data = malloc(extent.bytes);
    if (!extent_data)
        return ost_fail_memory(error);
    ost_status status = OST_OK;
    if (!is_write || stop - start < tensor->count)
        status = ost_cuda_download(device, extent_data, memory, extent.bytes, self->stream, error);
    if (status == OST_OK)
        copy_on_host(tensor, start, stop, extent_data, packed, is_write);
    if (status == OST_OK && is_write)
        status = upload_elements(self, memory, extent_data, error);
    free(extent_data);
    return status;
}

static PyObject *read_or_write(const tensor_bytes *self, PyObject *args, bool is_write)
{
    Py_ssize_t start;
    Py_buffer packed;
    if (!PyArg_ParseTuple(args, is_write ? "ny*" : "nw*", &start, &packed))
        return NULL;
    const size_t size = self->tensor.dtype.size, count = size ? (size_t)packed.len / size : 0;
    ost_error error;
    ost_status status;
    if (start < 0 || count == 0 || (size_t)start + count > self->tensor.count ||
        (is_write && self->tensor.readonly)) {
        status =
            ost_fail(&error, OST_ERR_VALUE, "the tensor has no such range of elements to copy");
    } else {
        PyThreadState *saved = PyEval_SaveThread();
        status = copy(self, (size_t)start, (size_t)start + count, packed.buf, is_write, &error);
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
    return PyUnicode_FromString(ost_dtype_name(((tensor_bytes *)self)->tensor.dtype).text);
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure))
{
    const ost_tensor *tensor = &((tensor_bytes *)self)->tensor;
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
    return PyBool_FromLong(is_plain(&((tensor_bytes *)self)->tensor));
}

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
    return ost_py_add_type(module, &spec, NULL) ? 0 : -1;
}
