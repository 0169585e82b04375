/* The parts of DLPack that need C: capsules, deleters and the exchange table.
 *
 * A tensor describes itself in `_record`: bytes that hold a DLTensor whose shape and strides are
 * still to be pointed at, the flags, and then the shape and the strides. Loaded by ctypes.PyDLL. */
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct legacy {
    dl_tensor tensor;
    void *owner;
    void (*deleter)(struct legacy *);
} legacy;

typedef struct versioned {
    uint32_t major, minor;
    void *owner;
    void (*deleter)(struct versioned *);
    uint64_t flags;
    dl_tensor tensor;
} versioned;

typedef struct {
    dl_tensor tensor;
    uint64_t flags;
    int64_t extents[];
} record;

enum { DL_CUDA = 2, MAX_DEVICES = 64 };

static _Thread_local void *current_streams[MAX_DEVICES];
static PyObject *record_name;
static PyObject *allocator; /* makes a tensor from a number of bytes and a device */

static int describe(PyObject *object, dl_tensor *tensor, uint64_t *flags)
{
    if (!record_name && !(record_name = PyUnicode_InternFromString("_record")))
        return -1;
    PyObject *bytes = PyObject_GetAttr(object, record_name);
    if (!bytes)
        return -1;
    record *found = (record *)PyBytes_AS_STRING(bytes);
    *tensor = found->tensor;
    *flags = found->flags;
    tensor->shape = found->extents;
    tensor->strides = found->extents + tensor->ndim;
    Py_DECREF(bytes); /* the tensor keeps it */
    return 0;
}

static void release(void *managed, PyObject *owner)
{
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(owner);
    PyMem_Free(managed);
    PyGILState_Release(state);
}

static void delete_legacy(legacy *managed)
{
    release(managed, managed->owner);
}

static void delete_versioned(versioned *managed)
{
    release(managed, managed->owner);
}

static int export_borrowed(void *object, dl_tensor *tensor)
{
    uint64_t flags;
    return describe(object, tensor, &flags);
}

static int export_owned(void *object, versioned **managed)
{
    versioned made = {.major = 1, .minor = 3, .owner = object, .deleter = delete_versioned};
    if (describe(object, &made.tensor, &made.flags) < 0)
        return -1;
    if (!(*managed = PyMem_Malloc(sizeof made))) {
        PyErr_NoMemory();
        return -1;
    }
    Py_INCREF(object);
    **managed = made;
    return 0;
}

static int allocate(dl_tensor *prototype, versioned **managed, void *context,
                    void (*set_error)(void *context, const char *kind, const char *message))
{
    const PyGILState_STATE state = PyGILState_Ensure();
    const bool is_modelled = prototype->ndim == 1 && prototype->device_type == DL_CUDA;
    PyObject *made =
        is_modelled ? PyObject_CallFunction(allocator, "Li",
                                            (long long)(*prototype->shape * prototype->bits / 8),
                                            prototype->device_id)
                    : NULL;
    const int result = made ? export_owned(made, managed) : -1;
    Py_XDECREF(made);
    if (result < 0) {
        PyErr_Clear();
        set_error(context, "MemoryError", "the stand-in's allocator has failed");
    }
    PyGILState_Release(state);
    return result;
}

static int current_work_stream(int32_t device_type, int32_t device, void **stream)
{
    if (device_type != DL_CUDA || device < 0 || device >= MAX_DEVICES) {
        PyErr_Format(PyExc_ValueError, "no stream for device (%d, %d)", device_type, device);
        return -1;
    }
    *stream = current_streams[device];
    return 0;
}

/* A consumer renames the capsule when it takes the tensor. */
static void drop_unused(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, "dltensor"))
        delete_legacy(PyCapsule_GetPointer(capsule, "dltensor"));
    else if (PyCapsule_IsValid(capsule, "dltensor_versioned"))
        delete_versioned(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
}

#pragma GCC visibility push(default)

void standin_set_current_stream(int device, void *stream)
{
    current_streams[device] = stream;
}

void standin_set_allocator(PyObject *function)
{
    allocator = Py_NewRef(function);
}

PyObject *standin_capsule(PyObject *object, int with_version)
{
    versioned *managed;
    if (export_owned(object, &managed) < 0)
        return NULL;
    if (!with_version) {
        const legacy older = {managed->tensor, object, delete_legacy};
        memcpy(managed, &older, sizeof older);
    }
    return PyCapsule_New(managed, with_version ? "dltensor_versioned" : "dltensor", drop_unused);
}

/* A consumer of tensors does not need the import. */
PyObject *standin_exchange_api(void)
{
    static struct {
        uint32_t major, minor;
        void *previous;
        __typeof__(allocate) *allocate;
        int (*export_owned)(void *, versioned **);
        void *import;
        int (*export_borrowed)(void *, dl_tensor *);
        int (*current_work_stream)(int32_t, int32_t, void **);
    } table = {1, 3, NULL, allocate, export_owned, NULL, export_borrowed, current_work_stream};
    return PyCapsule_New(&table, "dlpack_exchange_api", NULL);
}

#pragma GCC visibility pop
