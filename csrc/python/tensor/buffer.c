/* The Buffer type: allocation, views and attributes. */
#include "python/tensor/buffer.h"

#include "bootstrap/arena.h"
#include "device/device.h"
#include "device/memory.h"
#include "device/streams.h"
#include "op/tensor.h"
#include "python/errors.h"

PyTypeObject *ost_py_Buffer;

enum { HOST_ALIGNMENT = 64 };

static ost_py_buffer *make(ost_py_buffer *owner, int32_t device, ost_type type, size_t count)
{
    ost_py_buffer *self = (ost_py_buffer *)ost_py_Buffer->tp_alloc(ost_py_Buffer, 0);
    if (!self)
        return NULL;
    self->owner = owner ? (ost_py_buffer *)Py_NewRef(owner) : self;
    self->device = device;
    self->type = type;
    self->count = (Py_ssize_t)count;
    return self;
}

/* It may wait for the device, so it runs without the GIL. */
static ost_status allocate_on_device(ost_py_buffer *self, size_t bytes, ost_error *error)
{
    PyThreadState *saved = PyEval_SaveThread();
    const ost_status status = ost_cuda_allocate(self->device, bytes, &self->data, error);
    PyEval_RestoreThread(saved);
    return status;
}

static ost_status allocate(ost_py_buffer *self, size_t bytes, ost_error *error)
{
    if (self->device != OST_CPU)
        return allocate_on_device(self, bytes, error);
    void *memory;
    if (posix_memalign(&memory, HOST_ALIGNMENT, bytes) != 0)
        return ost_fail_memory(error);
    self->data = memory;
    return OST_OK;
}

ost_py_buffer *ost_py_buffer_new(int32_t device, ost_type type, size_t count)
{
    ost_py_buffer *self = make(NULL, device, type, count);
    ost_error error;
    /* An empty buffer gets an address too, since not every consumer accepts NULL. */
    const size_t bytes = (count ? count : 1) * ost_dtype_of(type).size;
    if (self && ost_py_check(allocate(self, bytes, &error), &error) < 0)
        Py_CLEAR(self);
    return self;
}

ost_py_buffer *ost_py_buffer_adopt(int32_t device, ost_type type, size_t count, char *data,
                                   void (*release)(void *context), void *context)
{
    ost_py_buffer *self = make(NULL, device, type, count);
    if (!self)
        return NULL;
    self->data = data;
    self->release = release;
    self->release_context = context;
    return self;
}

ost_py_buffer *ost_py_buffer_new_shared(ost_type type, size_t count)
{
    ost_py_buffer *self = make(NULL, OST_CPU, type, count);
    if (!self)
        return NULL;
    ost_error error;
    char *data;
    PyThreadState *saved = PyEval_SaveThread();
    const ost_status status = ost_arena_allocate(count * ost_dtype_of(type).size, &data, &error);
    PyEval_RestoreThread(saved);
    self->is_in_arena = status == OST_OK;
    if (self->is_in_arena)
        self->data = data;
    if (ost_py_check(status, &error) < 0)
        Py_CLEAR(self);
    return self;
}

PyObject *ost_py_buffer_view(ost_py_buffer *buffer, ost_type type, size_t first, size_t count)
{
    ost_py_buffer *view = make(buffer->owner, buffer->device, type, count);
    if (view)
        view->data = ost_py_buffer_at(buffer, type, first);
    return (PyObject *)view;
}

/* Freeing may wait for the device, so it runs without the GIL. */
static void free_on_device(const ost_py_buffer *self)
{
    PyThreadState *saved = PyEval_SaveThread();
    ost_cuda_free((ost_cuda_block){self->device, self->data, self->release, self->release_context});
    PyEval_RestoreThread(saved);
}

void ost_py_buffers_finish_frees(void)
{
    PyThreadState *saved = PyEval_SaveThread();
    ost_cuda_finish_frees();
    PyEval_RestoreThread(saved);
}

static void dealloc(PyObject *object)
{
    ost_py_buffer *self = (ost_py_buffer *)object;
    if (self->owner != self)
        Py_DECREF(self->owner);
    else if (self->is_in_arena)
        ost_arena_free(self->data);
    else if (self->device == OST_CPU)
        free(self->data);
    else if (self->data)
        free_on_device(self);
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

int ost_py_buffer_use_on(ost_py_buffer *buffer, void *stream)
{
    ost_py_buffer *owner = buffer->owner;
    ost_error error;
    if (owner->is_used && !ost_cuda_is_same_stream(owner->stream, stream) &&
        ost_py_check(ost_cuda_order_streams(owner->device, owner->stream, stream, &error), &error) <
            0)
        return -1;
    owner->stream = stream;
    owner->is_used = true;
    return 0;
}

static Py_ssize_t length(PyObject *self)
{
    return ((ost_py_buffer *)self)->count;
}

static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(ost_dtype_name(ost_dtype_of(((ost_py_buffer *)self)->type)).text);
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure))
{
    return Py_BuildValue("(n)", length(self));
}

static PyObject *repr(PyObject *object)
{
    const ost_py_buffer *self = (ost_py_buffer *)object;
    return PyUnicode_FromFormat("<buffer of %zd x %s on %s>", self->count,
                                ost_dtype_name(ost_dtype_of(self->type)).text,
                                ost_device_name(self->device).text);
}

static PyGetSetDef attributes[] = {
    {"dtype", get_dtype, NULL, "The element type's name, such as 'float32'.", NULL},
    {"shape", get_shape, NULL, "A tuple of the number of elements.", NULL},
    {0},
};

int ost_py_add_buffer(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc, "A flat tensor. Any framework's from_dlpack gives a view of it."},
        {Py_tp_dealloc, dealloc},
        {Py_tp_repr, repr},
        {Py_tp_methods, ost_py_buffer_methods},
        {Py_tp_getset, attributes},
        {Py_sq_length, length},
        {Py_bf_getbuffer, ost_py_buffer_getbuffer},
        {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat._core._Buffer",
                        .basicsize = sizeof(ost_py_buffer),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                        .slots = slots};
    return (ost_py_Buffer = ost_py_add_type(module, &spec, NULL)) ? 0 : -1;
}
