#include "device/memory.h"

#include "device/driver.h"

/* It avoids a stream's memory pool, which other GPUs cannot reach unless they are given access. */
ost_status ost_cuda_allocate(int32_t device, size_t bytes, char **memory, ost_error *error)
{
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    CUdeviceptr address = 0;
    const CUresult result = ost_cuda.cuMemAlloc_v2(&address, bytes);
    ost_cuda_scope_leave(&scope, OST_OK);
    *memory = (char *)address;
    if (result == OST_CU_ERROR_OUT_OF_MEMORY)
        return ost_fail(error, OST_ERR_MEMORY,
                        "CUDA device %d has no room for %zu bytes; if a framework's cache holds "
                        "the memory, empty it first, as torch.cuda.empty_cache() does",
                        device, bytes);
    return ost_cuda_check(result, "cuMemAlloc", error);
}

/* cuMemFree does not promise to wait. If the wait fails, a leak is better than a stray write. */
void ost_cuda_release(int32_t device, void (*release)(void *context), void *context)
{
    ost_cuda_scope scope;
    ost_error ignored;
    if (ost_cuda_scope_enter_device(device, &scope, &ignored) != OST_OK)
        return;
    if (ost_cuda.cuCtxSynchronize() == OST_CU_SUCCESS)
        release(context);
    ost_cuda_scope_leave(&scope, OST_OK);
}

static void free_now(void *memory)
{
    ost_cuda.cuMemFree_v2((uintptr_t)memory);
}

void ost_cuda_free(int32_t device, char *memory)
{
    if (memory)
        ost_cuda_release(device, free_now, memory);
}

ost_status ost_cuda_allocate_async(size_t bytes, char **memory, void *stream, ost_error *error)
{
    CUdeviceptr address;
    OST_TRY(OST_CUDA(error, cuMemAllocAsync, &address, bytes, stream));
    *memory = (char *)address;
    return OST_OK;
}

ost_status ost_cuda_free_async(char *memory, void *stream, ost_status status, ost_error *error)
{
    const CUresult freed = ost_cuda.cuMemFreeAsync((uintptr_t)memory, stream);
    return status == OST_OK ? ost_cuda_check(freed, "cuMemFreeAsync", error) : status;
}
