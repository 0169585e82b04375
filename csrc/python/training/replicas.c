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
    uint64_t form; /* a hash of its shape and type */
} loan;

static int borrow(PyObject *object, loan *lent)
{
    ost_tensor tensor;
    if (ost_py_view_borrow(object, NULL, &tensor, &lent->hold) < 0)
        return -1;
    lent->data = tensor.data;
    lent->bytes = tensor.count * tensor.dtype.size;
    lent->device = tensor.device;
    lent->form = ost_hash_add(
        ost_hash_bytes((const char *)tensor.dims, (size_t)tensor.ndim * sizeof *tensor.dims),
        ost_hash_add(tensor.dtype.type, tensor.dtype.size));
    ost_error error;
    ost_status status = OST_OK;
    if (lent->bytes && (!tensor.contiguous || !tensor.data))
        status =
            ost_fail(&error, OST_ERR_VALUE,
                     "a weight or buffer of the shape %s is not C-contiguous, or has no memory",
                     ost_shape_name(ost_tensor_shape(&tensor)).text);
    else if (lent->bytes && lent->device != OST_HOST)
        status = ost_cuda_resolve_device(&lent->device, 0, &error);
    if (status != OST_OK)
        ost_py_view_release(&lent->hold);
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
static int hash_one(const loan *lent, char *room, uint64_t *hash)
{
    const bool on_host = lent->device == OST_HOST;
    void *stream = NULL;
    if (lent->bytes && !on_host && ost_py_view_stream(&lent->hold, lent->device, &stream) < 0)
        return -1;
    *hash = lent->form;
    for (size_t at = 0; at < lent->bytes; at += CHUNK) {
        const size_t bytes = lent->bytes - at < CHUNK ? lent->bytes - at : CHUNK;
        const int refused =
            on_host ? 0 : ost_py_download(lent->device, room, lent->data + at, bytes, stream);
        if (refused > 0)
            PyErr_SetString(PyExc_RuntimeError, "the weights cannot be compared in a CUDA graph; "
                                                "run one step before capturing");
        if (refused)
            return -1;
        *hash = add_chunk(*hash, on_host ? lent->data + at : room, bytes);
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
        loan lent;
        uint64_t own = 0;
        if ((result = borrow(PyList_GET_ITEM(tensors, i), &lent)) < 0)
            break;
        result = hash_one(&lent, room, &own);
        ost_py_view_release(&lent.hold);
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

static int agree(ost_py_replicas *self, const loan *loans, size_t count, ost_py_group *group,
                 const char *caller)
{
    ost_py_agreement *agreement = &self->agreement;
    uint64_t layout = 0;
    for (size_t i = 0; i < count; i++)
        layout = ost_hash_add(layout, loans[i].form);
    if (layout != agreement->own.layout)
        ost_py_agreement_clear(agreement);
    agreement->own.layout = layout;
    agreement->tag = "the buffers (their number, order, shapes or types)";
    return ost_py_agreement_reach(agreement, group, caller);
}

static int make_room(ost_py_replicas *self, int32_t device, size_t bytes)
{
    if (self->packed && (size_t)self->packed->count >= bytes)
        return 0;
    if (self->packed && device != OST_HOST) {
        if ((!self->outgrown && !(self->outgrown = PyList_New(0))) ||
            PyList_Append(self->outgrown, (PyObject *)self->packed) < 0)
            return -1;
        bytes *= 2;
    }
    if (ost_py_prepare_moves(device) < 0)
        return -1;
    Py_XSETREF(self->packed, ost_py_buffer_new(device, OST_UINT8, bytes));
    return self->packed ? 0 : -1;
}

static size_t packed_size(const loan *lent)
{
    return lent->bytes < PACKED_BELOW ? (lent->bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : 0;
}

/* `moves` has room for one for each tensor. */
static int copy_small(ost_py_replicas *self, const loan *loans, size_t count, ost_conversion *moves,
                      ost_py_group *group, int32_t device)
{
    size_t bytes = 0, listed = 0;
    void *stream = NULL;
    for (const loan *each = loans; each < loans + count; each++) {
        if (bytes == 0 && each->bytes && device != OST_HOST &&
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
    for (const loan *each = loans; each < loans + count; place += packed_size(each++))
        if (packed_size(each))
            moves[listed++] =
                (ost_conversion){is_first ? place : each->data, is_first ? each->data : place,
                                 each->bytes, OST_UINT8, OST_UINT8};
    PyObject *used = ost_py_buffer_view(self->packed, OST_UINT8, 0, bytes);
    const bool failed = !used || (is_first && ost_py_move(device, moves, listed, 1, stream) < 0) ||
                        broadcast(used, group) < 0 ||
                        (!is_first && ost_py_move(device, moves, listed, 1, stream) < 0);
    Py_XDECREF(used);
    return failed ? -1 : 0;
}

static int require_device(const loan *lent, int32_t device)
{
    if (lent->bytes == 0 || lent->device == device)
        return 0;
    PyErr_Format(PyExc_ValueError, "a buffer is on %s, but the gradients are on %s",
                 ost_device_name(lent->device).text, ost_device_name(device).text);
    return -1;
}

int ost_py_replicas_copy(ost_py_replicas *self, PyObject *tensors, ost_py_group *group,
                         int32_t device, const char *caller)
{
    const size_t count = (size_t)PyList_GET_SIZE(tensors);
    if (count == 0 || group->comm->members.size == 1)
        return 0;
    loan *loans = PyMem_Calloc(count, sizeof *loans);
    ost_conversion *moves = PyMem_Calloc(count, sizeof *moves);
    if (!loans || !moves) {
        PyMem_Free(loans);
        PyMem_Free(moves);
        PyErr_NoMemory();
        return -1;
    }
    size_t held = 0;
    int result = 0;
    while (result == 0 && held < count &&
           (result = borrow(PyList_GET_ITEM(tensors, (Py_ssize_t)held), &loans[held])) == 0)
        result = require_device(&loans[held++], device);
    if (result == 0 && (result = agree(self, loans, count, group, caller)) == 0)
        result = copy_small(self, loans, count, moves, group, device);
    for (size_t i = 0; result == 0 && i < count; i++)
        if (loans[i].bytes >= PACKED_BELOW)
            result = broadcast(loans[i].hold.object, group);
    while (held > 0)
        ost_py_view_release(&loans[--held].hold);
    PyMem_Free(loans);
    PyMem_Free(moves);
    return result;
}

void ost_py_replicas_clear(ost_py_replicas *self)
{
    ost_py_agreement_clear(&self->agreement);
    Py_CLEAR(self->packed);
    Py_CLEAR(self->outgrown);
}
