/* Finds a tensor's memory through NumPy's struct, DLPack, the buffer protocol or a Python
 * adapter. */
#include "python/tensor/view.h"

#include "device/device.h"
#include "python/errors.h"
#include "python/tensor/buffer.h"
#include "python/tensor/dtypes.h"
#include "python/tensor/ndarray.h"

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "orthostrat needs a 64-bit platform");

typedef enum { BY_ADAPTER, BY_OWN, BY_NUMPY, BY_BUFFER, BY_EXCHANGE } protocol;

typedef struct {
    PyTypeObject *type;
    protocol by;
    const ost_dl_exchange *exchange;
    bool is_torch, is_paddle;
} tensor_kind;

static PyObject *is_conj_name, *is_dense_name, *is_neg_name, *storage_name;

static bool is_numpy_array(const PyTypeObject *type)
{
    /* A class written in Python can have any name, but is never immutable. */
    while (type && !(strcmp(type->tp_name, "numpy.ndarray") == 0 &&
                     (type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE)))
        type = type->tp_base;
    return type != NULL;
}

static const ost_dl_exchange *exchange_of(PyTypeObject *type)
{
    PyObject *capsule = PyObject_GetAttrString((PyObject *)type, "__dlpack_c_exchange_api__");
    const ost_dl_exchange *table =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    while (table && table->version.major != OST_DL_MAJOR_VERSION)
        table = table->older_table;
    return table;
}

static tensor_kind classify(PyObject *object)
{
    tensor_kind kind = {.type = Py_TYPE(object), .exchange = exchange_of(Py_TYPE(object))};
    PyObject *type = (PyObject *)kind.type;
    if (kind.type == ost_py_Buffer)
        kind.by = BY_OWN;
    else if (is_numpy_array(kind.type))
        kind.by = BY_NUMPY;
    else if (kind.exchange)
        kind.by = BY_EXCHANGE;
    /* CuPy offers managed memory as a buffer too, but without its stream. */
    else if (PyObject_CheckBuffer(object) &&
             !PyObject_HasAttrString(type, "__cuda_array_interface__"))
        kind.by = BY_BUFFER;
    kind.is_torch = PyObject_HasAttr(type, is_conj_name) && PyObject_HasAttr(type, is_neg_name) &&
                    PyObject_HasAttr(type, storage_name);
    kind.is_paddle =
        PyObject_HasAttr(type, is_dense_name) && PyObject_HasAttrString(type, "is_selected_rows");
    return kind;
}

static tensor_kind kind_of(PyObject *object)
{
    static tensor_kind recent[8];
    static size_t oldest;
    for (size_t i = 0; i < OST_LENGTH(recent); i++)
        if (recent[i].type == Py_TYPE(object))
            return recent[i];
    const tensor_kind kind = classify(object);
    tensor_kind *slot = &recent[oldest++ % OST_LENGTH(recent)];
    PyTypeObject *evicted = slot->type;
    *slot = kind;
    Py_INCREF(kind.type);
    Py_XDECREF(evicted);
    return kind;
}

static int set_shape(ost_tensor *tensor, int32_t ndim, const void *dims, const void *strides,
                     int64_t stride_unit)
{
    ost_error error;
    return ost_py_check(
        ost_tensor_set_shape(tensor, (ost_shape){ndim, dims}, strides, stride_unit, &error),
        &error);
}

/* Sets the device of a CUDA tensor whose protocol does not name one. */
static int locate_device(ost_tensor *tensor)
{
    tensor->device = OST_ANY_DEVICE;
    if (tensor->count == 0)
        return 0;
    ost_error error;
    return ost_py_check(ost_cuda_locate(tensor->data, &tensor->device, &error), &error);
}

static int read_buffer(const Py_buffer *buffer, ost_tensor *tensor)
{
    tensor->data = buffer->buf;
    tensor->device = OST_CPU;
    tensor->readonly = buffer->readonly;
    return set_shape(tensor, buffer->ndim, buffer->shape, buffer->strides, buffer->itemsize);
}

/* Asking NumPy for a buffer would be a fifth of a small call, and would hold no more than the
 * reference does. */
static int borrow_numpy(const ost_ndarray *array, ost_tensor *tensor)
{
    /* Describing a new type runs Python code, during which the array could be given another. */
    for (PyObject *described = NULL; described != array->descriptor;) {
        described = Py_NewRef(array->descriptor);
        const int known = ost_py_dtype_from_numpy(described, &tensor->dtype);
        Py_DECREF(described);
        if (known < 0)
            return -1;
    }
    tensor->data = array->data;
    tensor->device = OST_CPU;
    tensor->readonly = (array->flags & (OST_NDARRAY_WRITEABLE | OST_NDARRAY_WARNS_ON_WRITE)) !=
                       OST_NDARRAY_WRITEABLE;
    return set_shape(tensor, array->ndim, array->dims, array->strides, tensor->dtype.size);
}

static int borrow_own(ost_py_buffer *buffer, ost_tensor *tensor)
{
    buffer->was_accessed = true;
    tensor->data = buffer->data;
    tensor->dtype = ost_dtype_of(buffer->type);
    tensor->device = buffer->device;
    tensor->readonly = false;
    return set_shape(tensor, 1, &buffer->count, NULL, 1);
}

static int borrow_buffer(PyObject *object, ost_tensor *tensor, ost_py_hold *hold)
{
    const Py_buffer *buffer = &hold->buffer;
    if (PyObject_GetBuffer(object, &hold->buffer, PyBUF_RECORDS_RO) < 0 ||
        ost_py_dtype_from_format(buffer->format, buffer->itemsize, &tensor->dtype) < 0)
        return -1;
    return read_buffer(buffer, tensor);
}

static int read_dlpack(const ost_dl_tensor *given, ost_tensor *tensor)
{
    tensor->data = given->data ? (char *)given->data + given->byte_offset : NULL;
    if (ost_py_dtype_from_dlpack(given->dtype, &tensor->dtype) < 0 ||
        set_shape(tensor, given->ndim, given->shape, given->strides, 1) < 0)
        return -1;
    switch (given->device_type) {
    case OST_DL_CPU:
    case OST_DL_CUDA_HOST:
        tensor->device = OST_CPU;
        return 0;
    case OST_DL_CUDA:
        tensor->device = given->device_id < 0 ? OST_ANY_DEVICE : given->device_id;
        return 0;
    case OST_DL_CUDA_MANAGED:
        return locate_device(tensor);
    default:
        PyErr_Format(PyExc_ValueError, "it is on DLPack device type %d, not the CPU or CUDA",
                     given->device_type);
        return -1;
    }
}

static int read_managed(const ost_dl_managed *managed, ost_tensor *tensor)
{
    if (managed->version.major != OST_DL_MAJOR_VERSION) {
        PyErr_Format(PyExc_ValueError, "it uses DLPack version %u, not 1", managed->version.major);
        return -1;
    }
    /* Writing to a copy would be lost. */
    tensor->readonly = managed->flags & (OST_DL_READ_ONLY | OST_DL_IS_COPIED);
    return read_dlpack(&managed->tensor, tensor);
}

static int borrow_by_exchange(PyObject *object, ost_tensor *tensor, ost_py_hold *hold)
{
    ost_dl_managed *managed;
    if (hold->exchange->export_tensor(object, &managed) != 0)
        return -1;
    hold->managed = managed;
    return read_managed(managed, tensor);
}

/* The capsule is kept unconsumed, so its own destructor calls the deleter. */
static int read_capsule(PyObject *capsule, ost_tensor *tensor)
{
    if (PyCapsule_IsValid(capsule, "dltensor_versioned"))
        return read_managed(PyCapsule_GetPointer(capsule, "dltensor_versioned"), tensor);
    const ost_dl_unversioned *unversioned = PyCapsule_GetPointer(capsule, "dltensor");
    tensor->readonly = false;
    return unversioned ? read_dlpack(&unversioned->tensor, tensor) : -1;
}

static int read_numbers(PyObject *tuple, int64_t *numbers)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple) && i < OST_MAX_DIMS; i++) {
        int overflows;
        numbers[i] = PyLong_AsLongLongAndOverflow(PyTuple_GET_ITEM(tuple, i), &overflows);
        if (overflows)
            PyErr_SetString(PyExc_ValueError, "its shape or strides do not fit in 64 bits");
        if (numbers[i] == -1 && PyErr_Occurred())
            return -1;
    }
    return 0;
}

/* Reads an orthostrat._interop.tensors.Interface. */
static int read_interface(PyObject *interface, ost_tensor *tensor)
{
    unsigned long long address;
    PyObject *shape, *strides, *owner;
    const char *type;
    int size, on_device;
    int64_t dims[OST_MAX_DIMS], steps[OST_MAX_DIMS] = {0};
    if (!PyArg_ParseTuple(interface, "KO!O!sipO", &address, &PyTuple_Type, &shape, &PyTuple_Type,
                          &strides, &type, &size, &on_device, &owner) ||
        read_numbers(shape, dims) < 0 || read_numbers(strides, steps) < 0)
        return -1;
    tensor->data = (char *)address;
    tensor->dtype = ost_dtype_named(type, (uint32_t)size);
    tensor->readonly = false;
    tensor->device = OST_CPU;
    if (set_shape(tensor, (int32_t)PyTuple_GET_SIZE(shape), dims,
                  PyTuple_GET_SIZE(strides) ? steps : NULL, size) < 0)
        return -1;
    return on_device ? locate_device(tensor) : 0;
}

static int borrow_by_adapter(PyObject *object, PyObject *stream, ost_tensor *tensor,
                             ost_py_hold *hold)
{
    PyObject *source;
    int readonly;
    hold->keeper = ost_py_call_helper("orthostrat._interop.tensors", "export", "(OO)", object,
                                      stream ? stream : Py_None);
    if (!hold->keeper || !PyArg_ParseTuple(hold->keeper, "Op", &source, &readonly))
        return -1;
    const int result = PyTuple_Check(source)        ? read_interface(source, tensor)
                       : PyMemoryView_Check(source) ? borrow_buffer(source, tensor, hold)
                                                    : read_capsule(source, tensor);
    if (result == 0)
        tensor->readonly |= readonly != 0;
    return result;
}

/* torch can conjugate or negate a tensor by setting a flag, and DLPack then hands over bytes that
 * are not the tensor's values. */
static int refuse_lazy_signs(PyObject *object, ost_type type)
{
    PyObject *const questions[] = {is_neg_name, is_conj_name};
    const bool is_complex = type >= OST_COMPLEX32 && type <= OST_COMPLEX128;
    for (size_t i = 0; i <= is_complex; i++) {
        PyObject *answer = PyObject_CallMethodNoArgs(object, questions[i]);
        const bool lazy = answer == Py_True;
        Py_XDECREF(answer);
        if (lazy)
            PyErr_SetString(PyExc_ValueError, "it is a conjugated or negated view; call "
                                              "resolve_conj() or resolve_neg() on it first");
        if (!answer || lazy)
            return -1;
    }
    return 0;
}

/* A torch view reports its storage offset as its address if the storage has no memory, as after
 * FSDP has freed it. Asking torch is slow, so only an address below all known real ones is
 * checked. */
static int clear_false_address(PyObject *object, ost_tensor *tensor)
{
    static uintptr_t lowest_real = (uintptr_t)1 << 40U;
    const uintptr_t address = (uintptr_t)tensor->data;
    if (address >= lowest_real || !address)
        return 0;
    PyObject *offset = PyObject_CallMethod(object, "storage_offset", NULL);
    const size_t elements = offset ? PyLong_AsSize_t(offset) : 0;
    Py_XDECREF(offset);
    if (PyErr_Occurred())
        return -1;
    if (elements * tensor->dtype.size == address)
        tensor->data = NULL;
    else
        lowest_real = address;
    return 0;
}

/* Paddle exports every kind of tensor as if it were dense, which would read unrelated memory. */
static int require_dense(PyObject *object)
{
    PyObject *answer = PyObject_CallMethodNoArgs(object, is_dense_name);
    const bool dense = answer == Py_True;
    if (answer && !dense)
        PyErr_SetString(PyExc_ValueError, "it is sparse, distributed or without a value; "
                                          "only Paddle's dense tensors can be sent");
    Py_XDECREF(answer);
    return dense ? 0 : -1;
}

static int borrow(PyObject *object, PyObject *stream, ost_tensor *tensor, ost_py_hold *hold)
{
    const tensor_kind kind = kind_of(object);
    if (kind.is_paddle && require_dense(object) < 0)
        return -1;
    hold->object = Py_NewRef(object);
    hold->keeper = hold->buffer.obj = NULL;
    hold->managed = NULL;
    hold->exchange = kind.exchange;
    int result = kind.by == BY_NUMPY      ? borrow_numpy((ost_ndarray *)object, tensor)
                 : kind.by == BY_EXCHANGE ? borrow_by_exchange(object, tensor, hold)
                 : kind.by == BY_OWN      ? borrow_own((ost_py_buffer *)object, tensor)
                 : kind.by == BY_BUFFER   ? borrow_buffer(object, tensor, hold)
                                          : borrow_by_adapter(object, stream, tensor, hold);
    /* A buffer may be refused where another protocol works. */
    if (result < 0 && kind.by == BY_BUFFER && !hold->buffer.obj &&
        PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
        result = borrow_by_adapter(object, stream, tensor, hold);
    }
    if (result == 0 && kind.is_torch &&
        (refuse_lazy_signs(object, tensor->dtype.type) < 0 ||
         clear_false_address(object, tensor) < 0))
        result = -1;
    if (result < 0)
        ost_py_view_release(hold);
    return result;
}

int ost_py_view_borrow(PyObject *object, PyObject *stream, ost_tensor *tensor, ost_py_hold *hold)
{
    if (borrow(object, stream, tensor, hold) < 0)
        return -1;
    if (tensor->data || tensor->count == 0 || !PyObject_HasAttrString(object, "to_local"))
        return 0;
    ost_py_view_release(hold);
    PyErr_SetString(PyExc_ValueError,
                    "it is a DTensor, which only wraps this rank's shard and has no memory of its "
                    "own; pass its to_local() for that shard, or its full_tensor() for the whole");
    return -1;
}

int ost_py_view_pin(ost_py_hold *hold)
{
    /* torch's export holds the tensor but not its storage, which `tensor.data = other` would
     * free. */
    if (!hold->managed || !kind_of(hold->object).is_torch)
        return 0;
    hold->keeper = PyObject_CallMethodNoArgs(hold->object, storage_name);
    return hold->keeper ? 0 : -1;
}

int ost_py_view_pin_memory(ost_py_hold *hold)
{
    static PyObject *keep_memory;
    if (!hold->managed || !kind_of(hold->object).is_torch)
        return 0;
    if (!keep_memory &&
        !(keep_memory = ost_py_import("orthostrat._interop.torch_storage_private", "keep_memory")))
        return -1;
    hold->keeper = PyObject_CallOneArg(keep_memory, hold->object);
    return hold->keeper ? 0 : -1;
}

void ost_py_view_release(ost_py_hold *hold)
{
    if (hold->buffer.obj)
        PyBuffer_Release(&hold->buffer);
    if (hold->managed || hold->keeper) {
        /* A deleter may run Python code, which must not find an exception pending. */
        PyObject *pending = ost_py_take_exception();
        if (hold->managed && hold->managed->deleter)
            hold->managed->deleter(hold->managed);
        Py_XDECREF(hold->keeper);
        ost_py_restore_exception(pending);
    }
    Py_DECREF(hold->object);
}

const char *ost_py_view_why_readonly(const ost_py_hold *hold)
{
    const bool by_adapter = hold->keeper && PyTuple_CheckExact(hold->keeper);
    PyObject *why = by_adapter ? PyTuple_GET_ITEM(hold->keeper, 1) : NULL;
    return why && PyUnicode_Check(why) ? PyUnicode_AsUTF8(why) : NULL;
}

int ost_py_view_peek(PyObject *object, ost_tensor *tensor)
{
    ost_py_hold hold;
    if (borrow(object, NULL, tensor, &hold) < 0)
        return -1;
    ost_py_view_release(&hold);
    return 0;
}

int ost_py_view_stream(const ost_py_hold *hold, int32_t device, void **stream)
{
    if (hold->exchange)
        return hold->exchange->current_stream(OST_DL_CUDA, device, stream) == 0 ? 1 : -1;
    if (Py_IS_TYPE(hold->object, ost_py_Buffer)) {
        *stream = ((ost_py_buffer *)hold->object)->owner->stream;
        return 1;
    }
    PyObject *handle =
        ost_py_call_helper("orthostrat._interop.tensors", "current_stream", "(O)", hold->object);
    if (!handle)
        return -1;
    const bool named = handle != Py_None;
    if (named)
        *stream = PyLong_AsVoidPtr(handle);
    Py_DECREF(handle);
    return PyErr_Occurred() ? -1 : named;
}

int ost_py_add_view(PyObject *Py_UNUSED(module))
{
    return (is_conj_name = PyUnicode_InternFromString("is_conj")) &&
                   (is_dense_name = PyUnicode_InternFromString("is_dense")) &&
                   (is_neg_name = PyUnicode_InternFromString("is_neg")) &&
                   (storage_name = PyUnicode_InternFromString("untyped_storage"))
               ? 0
               : -1;
}
