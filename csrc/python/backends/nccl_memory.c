#include "python/backends/nccl_memory.h"

#include "backends/nccl/registration.h"
#include "device/driver.h"
#include "python/backends/backends.h"
#include "python/errors.h"
#include "python/gil.h"

/* A buffer and its registration each have a reference. */
typedef struct {
    _Atomic int references;
    int32_t device;
    char *data;
} block;

static void release(void *context)
{
    block *self = context;
    if (--self->references > 0)
        return;
    ost_nccl_free(self->device, self->data);
    free(self);
}

int ost_py_check_registration(void)
{
    ost_error error;
    return ost_py_device_load() < 0 ? -1
                                    : ost_py_check(ost_nccl_check_registration(&error), &error);
}

ost_py_buffer *ost_py_registrable_buffer_new(int32_t device, ost_type type, size_t count)
{
    if (ost_py_check_registration() < 0)
        return NULL;
    block *made = malloc(sizeof *made);
    if (!made)
        return (ost_py_buffer *)PyErr_NoMemory();
    *made = (block){.references = 1, .device = device};
    ost_error error;
    const size_t bytes = (count ? count : 1) * ost_dtype_of(type).size;
    if (ost_py_check(ost_nccl_allocate(device, bytes, &made->data, &error), &error) < 0) {
        free(made);
        return NULL;
    }
    ost_py_buffer *buffer = ost_py_buffer_adopt(device, type, count, made->data, release, made);
    if (!buffer)
        release(made);
    return buffer;
}

int ost_py_range_register(ost_comm *comm, ost_py_range range, int64_t timeout)
{
    ost_nccl_buffer buffer = {
        .comm = comm, .data = range.data, .bytes = range.bytes, .timeout = timeout};
    if (range.buffer) {
        block *held = range.buffer->release_context;
        held->references++;
        buffer.hold = (ost_nccl_hold){release, held};
    }
    bool is_registered;
    ost_py_waiter waiter = ost_py_waiter_begin();
    ost_error error;
    const ost_status status = ost_nccl_register(&buffer, &is_registered, &waiter.base, &error);
    ost_py_waiter_end(&waiter);
    return ost_py_check(status, &error) < 0 ? -1 : is_registered;
}

int ost_py_range_deregister(ost_comm *comm, char *data, int64_t timeout)
{
    const ost_nccl_buffer buffer = {.comm = comm, .data = data, .timeout = timeout};
    ost_py_waiter waiter = ost_py_waiter_begin();
    ost_error error;
    const ost_status status = ost_nccl_deregister(&buffer, &waiter.base, &error);
    ost_py_waiter_end(&waiter);
    return ost_py_check(status, &error);
}

/* torch's CUDAPluggableAllocator finds these two by name, and calls them without the GIL. */
#pragma GCC visibility push(default)
void *orthostrat_nccl_allocate(size_t bytes, int device, void *stream);
void orthostrat_nccl_free(void *memory, size_t bytes, int device, void *stream);
#pragma GCC visibility pop

void *orthostrat_nccl_allocate(size_t bytes, int device, void *Py_UNUSED(stream))
{
    char *memory;
    ost_error error;
    return ost_nccl_allocate(device, bytes, &memory, &error) == OST_OK ? memory : NULL;
}

/* torch counts on the wait for the device that cudaFree makes. If that fails, a leak is better than
 * a stray write. */
void orthostrat_nccl_free(void *memory, size_t Py_UNUSED(bytes), int device,
                          void *Py_UNUSED(stream))
{
    ost_cuda_scope scope;
    ost_error error;
    if (ost_cuda_scope_enter_device(device, &scope, &error) != OST_OK)
        return;
    if (ost_cuda.cuCtxSynchronize() == OST_CU_SUCCESS)
        ost_nccl_free(device, memory);
    ost_cuda_scope_leave(&scope, OST_OK);
}
