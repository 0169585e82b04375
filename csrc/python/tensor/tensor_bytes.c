/* _Borrowed: a tensor of any framework, strides and device, as bytes in C order. */
#include "python/module.h"

#include "checkpoint/strided.h"
#include "device/device.h"
#include "device/memory.h"
#include "python/errors.h"
#include "python/tensor/view.h"

typedef struct {
    PyObject_HEAD
    ost_tensor tensor;
    ost_py_hold hold;
    void *stream;
    bool is_held;
} borrowed;

static const char *find_fault(const ost_tensor *tensor, bool is_written)
{
    if (tensor->count == 0)
        return NULL;
    if (!tensor->data)
        return "it has no memory";
    if (is_written && tensor->readonly)
        return "it is read-only";
    if (is_written && ost_strided_may_overlap(tensor))
        return "its elements may share memory, as in a broadcast view";
    return NULL;
}

static int borrow(borrowed *self, PyObject *object, bool is_written)
{
    ost_tensor *tensor = &self->tensor;
    if (ost_py_view_borrow(object, NULL, tensor, &self->hold) < 0)
        return -1;
    self->is_held = true;
    if (ost_py_view_pin(&self->hold) < 0)
        return -1;
    const char *fault = find_fault(tensor, is_written);
    if (fault) {
        PyErr_SetString(PyExc_ValueError, fault);
        return -1;
    }
    tensor->readonly = !is_written;
    if (tensor->device == OST_HOST || tensor->count == 0)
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
    if (self && borrow((borrowed *)self, object, is_written) < 0)
        Py_CLEAR(self);
    return self;
}

static void dealloc(PyObject *object)
{
    borrowed *self = (borrowed *)object;
    if (self->is_held)
        ost_py_view_release(&self->hold);
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

static bool is_plain(const ost_tensor *tensor)
{
    return tensor->device == OST_HOST && tensor->contiguous;
}

static int lend(PyObject *object, Py_buffer *view, int flags)
{
    const ost_tensor *tensor = &((borrowed *)object)->tensor;
    if (!is_plain(tensor)) {
        view->obj = NULL;
        PyErr_SetString(PyExc_BufferError, "the tensor is not contiguous host memory");
        return -1;
    }
    return PyBuffer_FillInfo(view, object, tensor->data,
                             (Py_ssize_t)(tensor->count * tensor->dtype.size), tensor->readonly,
                             flags);
}

static void copy_on_host(const ost_tensor *tensor, size_t start, size_t stop, char *reached,
                         char *packed, bool is_write)
{
    if (is_write)
        ost_strided_unpack(tensor, start, stop, reached, packed);
    else
        ost_strided_pack(tensor, start, stop, reached, packed);
}

/* What lies between the view's elements may be in use, so it is not written. */
static ost_status upload_elements(const borrowed *self, char *memory, const char *reached,
                                  ost_error *error)
{
    const int32_t device = self->tensor.device;
    const ost_planes planes = ost_strided_planes(&self->tensor);
    for (size_t number = 0; number < planes.count; number++) {
        const size_t at = ost_planes_offset(&planes, number);
        OST_TRY(planes.pitch
                    ? ost_cuda_upload_rows(device, memory + at, reached + at, planes.width,
                                           planes.pitch, planes.height, self->stream, error)
                    : ost_cuda_upload(device, memory + at, reached + at, planes.width, self->stream,
                                      error));
    }
    return OST_OK;
}

static ost_status copy(const borrowed *self, size_t start, size_t stop, char *packed, bool is_write,
                       ost_error *error)
{
    const ost_tensor *tensor = &self->tensor;
    const ost_reach reach = ost_strided_reach(tensor, start, stop);
    char *memory = tensor->data + reach.first;
    if (tensor->device == OST_HOST) {
        copy_on_host(tensor, start, stop, memory, packed, is_write);
        return OST_OK;
    }
    const int32_t device = tensor->device;
    if (tensor->contiguous)
        return is_write
                   ? ost_cuda_upload(device, memory, packed, reach.bytes, self->stream, error)
                   : ost_cuda_download(device, packed, memory, reach.bytes, self->stream, error);
    /* One copy of all that the view spans is far faster than one for each of its rows. */
    char *reached = malloc(reach.bytes);
    if (!reached)
        return ost_fail_memory(error);
    ost_status status = OST_OK;
    if (!is_write || stop - start < tensor->count)
        status = ost_cuda_download(device, reached, memory, reach.bytes, self->stream, error);
    if (status == OST_OK)
        copy_on_host(tensor, start, stop, reached, packed, is_write);
    if (status == OST_OK && is_write)
        status = upload_elements(self, memory, reached, error);
    free(reached);
    return status;
}

static PyObject *transfer(const borrowed *self, PyObject *args, bool is_write)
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
        status = ost_fail(&error, OST_ERR_VALUE, "the tensor has no such stretch to copy");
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
    return transfer((borrowed *)self, args, false);
}

static PyObject *write_from(PyObject *self, PyObject *args)
{
    return transfer((borrowed *)self, args, true);
}

static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(ost_dtype_name(((borrowed *)self)->tensor.dtype).text);
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure))
{
    const ost_tensor *tensor = &((borrowed *)self)->tensor;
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
    return PyBool_FromLong(is_plain(&((borrowed *)self)->tensor));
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
    {"is_plain", get_is_plain, NULL, "Whether it is contiguous host memory, and so a buffer.",
     NULL},
    {0},
};

int ost_py_add_tensor_bytes(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc, "_Borrowed(tensor, is_written, /)\n--\n\nA tensor as bytes in C order."},
        {Py_tp_new, make},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, attributes},
        {Py_bf_getbuffer, lend},
        {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat._core._Borrowed",
                        .basicsize = sizeof(borrowed),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
                        .slots = slots};
    return ost_py_add_type(module, &spec, NULL) ? 0 : -1;
}
