/* Hashes and broadcasts replicated tensors. */
#include "python/training/replicas.h"

#include "checkpoint/checksums.h"
#include "device/device.h"
#include "python/collectives/entry.h"
#include "python/errors.h"
#include "python/tensor/copy.h"
#include "python/tensor/view.h"

enum { CHUNK = 4 << 20, PACKED_BELOW = 64 << 10, ALIGNMENT = 16 };

typedef struct {
    ost_py_hold hold;
    char *data;
    size_t bytes;
    int32_t device;
    uint64_t meta_hash; /* a hash of its shape and type */
} held_tensor;

static int borrow(PyObject *object, held_tensor *held)
{
    ost_tensor tensor;
    if (ost_py_view_borrow(object, NULL, &tensor, &held->hold) < 0)
        return -1;
    held->data = tensor.data;
    held->bytes = tensor.count * tensor.dtype.size;
    held->device = tensor.device;
    held->meta_hash = ost_hash_add(
        ost_hash_bytes((const char *)tensor.dims, (size_t)tensor.ndim * sizeof *tensor.dims),
        ost_hash_add(tensor.dtype.type, tensor.dtype.size));
    ost_error error;
    ost_status status = OST_OK;
    if (held->bytes && (!tensor.contiguous || !tensor.data))
        status =
            ost_fail(&error, OST_ERR_VALUE,
                     "a weight or buffer of the shape %s is not C-contiguous, or has no memory",
                     ost_shape_name(ost_tensor_shape(&tensor)).text);
    else if (held->bytes && held->device != OST_CPU)
        status = ost_cuda_resolve_device(&held->device, 0, &error);
    if (status != OST_OK)
        ost_py_view_release(&held->hold);
    return ost_py_check(status, &error);
}

static uint64_t add_chunk(uint64_t hash, const char *chunk, size_t bytes)
{
    uint32_t sums[CHUNK / OST_CHECKSUM_BLOCK];
    PyThreadState *saved = PyEval_SaveThread();
    ost_checksums(chunk, bytes, false, sums);
    PyEval_RestoreThread(saved);
    for (size_t i = 0; i < ost_checksum_count(bytes); i++)
        hash = ost_hash_add(hash, sums[i]);
    return hash;
}

/* `room` holds a chunk. */
static int hash_one(const held_tensor *held, char *room, uint64_t *hash)
{
    const bool on_host = held->device == OST_CPU;
    void *stream = NULL;
    if (held->bytes && !on_host && ost_py_view_stream(&held->hold, held->device, &stream) < 0)
        return -1;
    *hash = held->meta_hash;
    for (size_t at = 0; at < held->bytes; at += CHUNK) {
        const size_t bytes = held->bytes - at < CHUNK ? held->bytes - at : CHUNK;
        const int refused =
            on_host ? 0 : ost_py_download(held->device, room, held->data + at, bytes, stream);
        if (refused > 0)
            PyErr_SetString(PyExc_RuntimeError, "the weights cannot be compared in a CUDA graph; "
                                                "run one step before capturing");
        if (refused)
            return -1;
        *hash = add_chunk(*hash, on_host ? held->data + at : room, bytes);
    }
    return 0;
}

int ost_py_replicas_hash(PyObject *tensors, ost_list_hash *hash)
{
    char *room = PyMem_Malloc(CHUNK);
    if (!room) {
        PyErr_NoMemory();
        return -1;
    }
    *hash = (ost_list_hash){0};
    int result = 0;
    for (Py_ssize_t i = 0; result == 0 && i < PyList_GET_SIZE(tensors); i++) {
        held_tensor held;
        uint64_t own = 0;
        if ((result = borrow(PyList_GET_ITEM(tensors, i), &held)) < 0)
            break;
        result = hash_one(&held, room, &own);
        ost_py_view_release(&held.hold);
        ost_list_hash_add(hash, own);
    }
    PyMem_Free(room);
    return result;
}

static int broadcast(PyObject *tensor, ost_py_group *group)
{
    PyObject *first = PyLong_FromLong(0);
    const ost_py_call call = {.method = OST_BROADCAST, .tensor = tensor, .root = first};
    PyObject *none = first ? ost_py_run((PyObject *)group, &call) : NULL;
    Py_XDECREF(first);
    Py_XDECREF(none);
    return none ? 0 : -1;
}

int ost_py_replicas_broadcast(PyObject *tensors, ost_py_group *group)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tensors); i++)
        if (broadcast(PyList_GET_ITEM(tensors, i), group) < 0)
            return -1;
    return 0;
}

static int check_members(ost_py_replicas *self, const held_tensor *held_tensors, size_t count,
                         ost_py_group *group, const char *caller)
{
    ost_py_consistency *consistency = &self->consistency;
    uint64_t layout = 0;
    for (size_t i = 0; i < count; i++)
        layout = ost_hash_add(layout, held_tensors[i].meta_hash);
    if (layout != consistency->own.layout)
        ost_py_consistency_clear(consistency);
    consistency->own.layout = layout;
    consistency->subject = "the buffers (their number, order, shapes or types)";
    return ost_py_consistency_verify(consistency, group, caller);
}

static int make_room(ost_py_replicas *self, int32_t device, size_t bytes)
{
    if (self->packed && (size_t)self->packed->count >= bytes)
        return 0;
    if (self->packed && device != OST_CPU) {
        if ((!self->outgrown && !(self->outgrown = PyList_New(0))) ||
            PyList_Append(self->outgrown, (PyObject *)self->packed) < 0)
            return -1;
        bytes *= 2;
    }
    if (ost_py_prepare_conversions(device) < 0)
        return -1;
    Py_XSETREF(self->packed, ost_py_buffer_new(device, OST_UINT8, bytes));
    return self->packed ? 0 : -1;
}

static size_t packed_size(const held_tensor *held)
{
    return held->bytes < PACKED_BELOW ? (held->bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : 0;
}

/* `conversions` has room for one entry per tensor. */
static int copy_small(ost_py_replicas *self, const held_tensor *held_tensors, size_t count,
                      ost_conversion *conversions, ost_py_group *group, int32_t device)
{
    size_t bytes = 0, listed = 0;
    void *stream = NULL;
    for (const held_tensor *each = held_tensors; each < held_tensors + count; each++) {
        if (bytes == 0 && each->bytes && device != OST_CPU &&
            ost_py_view_stream(&each->hold, device, &stream) < 0)
            return -1;
        bytes += packed_size(each);
    }
    if (bytes == 0)
        return 0;
    if (make_room(self, device, bytes) < 0 || ost_py_buffer_use_on(self->packed, stream) < 0)
        return -1;
    const bool is_first = group->comm->position == 0;
    char *place = self->packed->data;
    for (const held_tensor *each = held_tensors; each < held_tensors + count;
         place += packed_size(each++))
        if (packed_size(each))
            conversions[listed++] =
                (ost_conversion){is_first ? place : each->data, is_first ? each->data : place,
                                 each->bytes, OST_UINT8, OST_UINT8};
    PyObject *used = ost_py_buffer_view(self->packed, OST_UINT8, 0, bytes);
    const bool failed = !used ||
                        (is_first && ost_py_convert(device, conversions, listed, 1, stream) < 0) ||
                        broadcast(used, group) < 0 ||
                        (!is_first && ost_py_convert(device, conversions, listed, 1, stream) < 0);
    Py_XDECREF(used);
    return failed ? -1 : 0;
}

static int require_device(const held_tensor *held, int32_t device)
{
    if (held->bytes == 0 || held->device == device)
        return 0;
    PyErr_Format(PyExc_ValueError, "a buffer is on %s, but the gradients are on %s",
                 ost_device_name(held->device).text, ost_device_name(device).text);
    return -1;
}

int ost_py_replicas_copy(ost_py_replicas *self, PyObject *tensors, ost_py_group *group,
                         int32_t device, const char *caller)
{
    const size_t count = (size_t)PyList_GET_SIZE(tensors);
    if (count == 0 || group->comm->members.size == 1)
        return 0;
    held_tensor *held_tensors = PyMem_Calloc(count, sizeof *held_tensors);
    ost_conversion *conversions = PyMem_Calloc(count, sizeof *conversions);
    if (!held_tensors || !conversions) {
        PyMem_Free(held_tensors);
        PyMem_Free(conversions);
        PyErr_NoMemory();
        return -1;
    }
    size_t held_count = 0;
    int result = 0;
    while (result == 0 && held_count < count &&
           (result = borrow(PyList_GET_ITEM(tensors, (Py_ssize_t)held_count),
                            &held_tensors[held_count])) == 0)
        result = require_device(&held_tensors[held_count++], device);
    if (result == 0 && (result = check_members(self, held_tensors, count, group, caller)) == 0)
        result = copy_small(self, held_tensors, count, conversions, group, device);
    for (size_t i = 0; result == 0 && i < count; i++)
        if (held_tensors[i].bytes >= PACKED_BELOW)
            result = broadcast(held_tensors[i].hold.object, group);
    while (held_count > 0)
        ost_py_view_release(&held_tensors[--held_count].hold);
    PyMem_Free(held_tensors);
    PyMem_Free(conversions);
    return result;
}

void ost_py_replicas_clear(ost_py_replicas *self)
{
    ost_py_consistency_clear(&self->consistency);
    Py_CLEAR(self->packed);
    Py_CLEAR(self->outgrown);
}
