#include "device/scratch.h"

#include <pthread.h>
#include <stdlib.h>

#include "device/driver.h"

/* What a pool keeps over a synchronisation. The driver's default pool keeps nothing, so each step
 * of a training loop would map its scratch again, if a framework's cache had left any room. */
static const cuuint64_t KEPT_BYTES = (cuuint64_t)256 << 20U;

typedef struct pool {
    const struct pool *next;
    int32_t device;
    CUmemoryPool handle;
} pool;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const pool *pools;

static ost_status make_pool(int32_t device, CUmemoryPool *handle, ost_error *error)
{
    const CUmemPoolProps properties = {
        .allocType = OST_CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = OST_CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
    OST_TRY(OST_CUDA(error, cuMemPoolCreate, handle, &properties));
    OST_TRY(OST_CUDA(error, cuMemPoolSetAttribute, *handle, OST_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                     &(cuuint64_t){KEPT_BYTES}));
    /* To reuse memory, the pool would otherwise make one stream wait for another, which may itself
     * wait for a peer. */
    return OST_CUDA(error, cuMemPoolSetAttribute, *handle,
                    OST_CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, &(int){0});
}

/* Needs the lock. */
static ost_status find_pool(int32_t device, CUmemoryPool *handle, ost_error *error)
{
    for (const pool *each = pools; each; each = each->next) {
        *handle = each->handle;
        if (each->device == device)
            return OST_OK;
    }
    OST_TRY(make_pool(device, handle, error));
    pool *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return ost_fail_memory(error);
    *fresh = (pool){pools, device, *handle};
    pools = fresh;
    return OST_OK;
}

static ost_status allocate(int32_t device, size_t bytes, char **memory, CUstream stream,
                           ost_error *error)
{
    CUmemoryPool handle;
    pthread_mutex_lock(&lock);
    const ost_status status = find_pool(device, &handle, error);
    pthread_mutex_unlock(&lock);
    OST_TRY(status);
    CUdeviceptr address;
    const CUresult result = ost_cuda.cuMemAllocFromPoolAsync(&address, bytes, handle, stream);
    if (result == OST_CU_ERROR_OUT_OF_MEMORY)
        return ost_fail(error, OST_ERR_MEMORY,
                        "CUDA device %d has no room for %zu bytes of scratch memory", device,
                        bytes);
    OST_TRY(ost_cuda_check(result, "cuMemAllocFromPoolAsync", error));
    *memory = (char *)address;
    return OST_OK;
}

ost_status ost_cuda_scratch_allocate(int32_t device, size_t bytes, char **memory, void *stream,
                                     ost_error *error)
{
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    return ost_cuda_scope_leave(&scope, allocate(device, bytes, memory, stream, error));
}

ost_status ost_cuda_scratch_free(int32_t device, char *memory, void *stream, ost_status status,
                                 ost_error *error)
{
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    const CUresult freed = ost_cuda.cuMemFreeAsync((uintptr_t)memory, stream);
    return ost_cuda_scope_leave(
        &scope, status == OST_OK ? ost_cuda_check(freed, "cuMemFreeAsync", error) : status);
}
