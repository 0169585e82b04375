/* Exports a Buffer of real numbers to frameworks, through DLPack and the buffer protocol. */
#include "python/tensor/buffer.h"

#include "device/device.h"
#include "device/streams.h"
#include "python/args.h"
#include "python/errors.h"
#include "python/tensor/dlpack.h"

static const char VERSIONED[] = "dltensor_versioned", UNVERSIONED[] = "dltensor";

/* A capsule points to one of the two forms. */
typedef struct {
    ost_dl_managed versioned;
    ost_dl_unversioned unversioned;
    int64_t dim, stride;
    ost_py_buffer *buffer;
} exported_view;

/* A consumer may call the deleter from any thread, and even after Python has ended. */
static void end_export(exported_view *exported)
{
    if (Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        exported->buffer->exports--;
        Py_DECREF(exported->buffer);
        PyGILState_Release(state);
    }
    free(exported);
}

static void delete_versioned(ost_dl_managed *managed)
{
    end_export(managed->context);
}

static void delete_unversioned(ost_dl_unversioned *managed)
{
    end_export(managed->context);
}

/* A consumer renames the capsule when it takes over the duty to call the deleter. */
static void destroy_capsule(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, VERSIONED))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
    else if (PyCapsule_IsValid(capsule, UNVERSIONED))
        delete_unversioned(PyCapsule_GetPointer(capsule, UNVERSIONED));
}

static uint8_t code_of(ost_type type)
{
    if (type >= OST_FLOAT16)
        return type == OST_BFLOAT16 ? OST_DL_BFLOAT : OST_DL_FLOAT;
    return type == OST_INT8 || type == OST_INT32 || type == OST_INT64 ? OST_DL_INT : OST_DL_UINT;
}

static ost_dl_tensor describe(const ost_py_buffer *self)
{
    const bool on_host = self->device < 0;
    return (ost_dl_tensor){.data = self->data,
                           .device_type = on_host ? OST_DL_CPU : OST_DL_CUDA,
                           .device_id = on_host ? 0 : self->device,
                           .ndim = 1,
                           .dtype = {.code = code_of(self->type),
                                     .bits = (uint8_t)(8 * ost_dtype_of(self->type).size),
                                     .lanes = 1}};
}

static PyObject *make_capsule(ost_py_buffer *self, bool versioned)
{
    exported_view *exported = malloc(sizeof *exported);
    if (!exported)
        return PyErr_NoMemory();
    ost_dl_tensor tensor = describe(self);
    tensor.shape = &exported->dim;
    tensor.strides = &exported->stride;
    *exported = (exported_view){
        .versioned = {.version = {OST_DL_MAJOR_VERSION, 0},
                      .context = exported,
                      .deleter = delete_versioned,
                      .tensor = tensor},
        .unversioned = {.tensor = tensor, .context = exported, .deleter = delete_unversioned},
        .dim = self->count,
        .stride = 1,
        .buffer = (ost_py_buffer *)Py_NewRef(self)};
    self->exports++;
    self->was_accessed = true;
    PyObject *capsule = versioned
                            ? PyCapsule_New(&exported->versioned, VERSIONED, destroy_capsule)
                            : PyCapsule_New(&exported->unversioned, UNVERSIONED, destroy_capsule);
    if (!capsule)
        end_export(exported);
    return capsule;
}

static PyObject *dlpack_device(PyObject *self, PyObject *Py_UNUSED(none))
{
    const ost_dl_tensor tensor = describe((ost_py_buffer *)self);
    return Py_BuildValue("(ii)", tensor.device_type, tensor.device_id);
}

static int refuse_copies(PyObject *self, PyObject *device, PyObject *copy)
{
    PyObject *own = dlpack_device(self, NULL);
    int copies = own ? ost_py_flag(copy, false) : -1;
    if (copies == 0 && ost_py_given(device))
        copies = PyObject_RichCompareBool(own, device, Py_NE);
    Py_XDECREF(own);
    if (copies > 0)
        PyErr_SetString(
            PyExc_BufferError,
            "this buffer cannot be exported as a copy or to another device; copy the view instead");
    return copies ? -1 : 0;
}

static int make_ready_on(const ost_py_buffer *self, PyObject *stream)
{
    enum { UNORDERED = -1, LEGACY_DEFAULT = 1 };
    int64_t handle = LEGACY_DEFAULT;
    if (ost_py_given(stream) && ost_py_integer(stream, "stream", &handle) < 0)
        return -1;
    void *own = self->owner->stream, *theirs = (void *)(intptr_t)handle;
    if (self->device < 0 || handle == UNORDERED || ost_cuda_is_same_stream(own, theirs))
        return 0;
    ost_error error;
    return ost_py_check(ost_cuda_order_streams(self->device, own, theirs, &error), &error);
}

static PyObject *dlpack(PyObject *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    enum { STREAM, MAX_VERSION, DL_DEVICE, COPY };
    static ost_py_signature signature = {.function = "__dlpack__",
                                         .names = {"stream", "max_version", "dl_device", "copy"}};
    PyObject *given[OST_PY_MAX_PARAMETERS];
    int major = 0, minor;
    if (ost_py_parse(&signature, args, nargs, kwnames, given) < 0 ||
        (ost_py_given(given[MAX_VERSION]) &&
         !PyArg_Parse(given[MAX_VERSION], "(ii)", &major, &minor)) ||
        refuse_copies(self, given[DL_DEVICE], given[COPY]) < 0 ||
        make_ready_on((ost_py_buffer *)self, given[STREAM]) < 0)
        return NULL;
    return make_capsule((ost_py_buffer *)self, major >= OST_DL_MAJOR_VERSION);
}

PyMethodDef ost_py_buffer_methods[] = {
    {"__dlpack__", OST_PY_METHOD(dlpack), METH_FASTCALL | METH_KEYWORDS,
     "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\n"},
    {"__dlpack_device__", dlpack_device, METH_NOARGS, "__dlpack_device__($self, /)\n--\n\n"},
    {0},
};

int ost_py_buffer_getbuffer(PyObject *object, Py_buffer *view, int flags)
{
    static const char *const FORMATS[OST_TYPE_COUNT] = {
        [OST_INT8] = "b",    [OST_UINT8] = "B",   [OST_INT32] = "i",
        [OST_UINT32] = "I",  [OST_INT64] = "l",   [OST_UINT64] = "L",
        [OST_FLOAT16] = "e", [OST_FLOAT32] = "f", [OST_FLOAT64] = "d"};
    ost_py_buffer *self = (ost_py_buffer *)object;
    const bool typed = flags & PyBUF_FORMAT;
    view->obj = NULL;
    if (self->device >= 0 || (typed && !FORMATS[self->type])) {
        PyErr_Format(PyExc_BufferError, "%R can be viewed only through DLPack%s", object,
                     self->device < 0 ? " or as bytes" : "");
        return -1;
    }
    const Py_ssize_t size = ost_dtype_of(self->type).size;
    if (PyBuffer_FillInfo(view, object, self->data, self->count * size, false, flags) < 0)
        return -1;
    self->was_exposed = self->was_accessed = true;
    if (typed) {
        view->format = (char *)FORMATS[self->type];
        view->itemsize = size;
        view->shape = view->shape ? &self->count : NULL;
    }
    return 0;
}

bool ost_py_buffer_is_exported(const ost_py_buffer *buffer)
{
    return buffer->exports > 0 || (buffer->was_exposed && Py_REFCNT(buffer) > 1);
}
