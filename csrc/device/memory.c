#include "device/memory.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "device/driver.h"

static const int64_t POLL = 5 * OST_MILLISECOND;

typedef struct deferred {
    struct deferred *next;
    ost_cuda_block block;
} deferred;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static deferred *newest;
static bool has_thread;
static bool (*_Atomic idle_test)(void);

/* cuCtxSynchronize would end any capture on the device with an error. cuMemFree waits for the
 * device too, as torch's allocator counts on, and NCCL calls it during captures. Other allocators
 * do not wait, so a byte is freed for them. If the wait fails, a leak is better than a stray write.
 */
static void free_now(const ost_cuda_block *block)
{
    ost_cuda_scope scope;
    ost_error ignored;
    if (ost_cuda_scope_enter_device(block->device, &scope, &ignored) != OST_OK)
        return;
    CUdeviceptr byte;
    if (!block->release)
        ost_cuda.cuMemFree_v2((uintptr_t)block->data);
    else if (ost_cuda.cuMemAlloc_v2(&byte, 1) == OST_CU_SUCCESS &&
             ost_cuda.cuMemFree_v2(byte) == OST_CU_SUCCESS)
        block->release(block->context);
    ost_cuda_scope_leave(&scope, OST_OK);
}

void ost_cuda_set_idle_test(bool (*is_idle)(void))
{
    idle_test = is_idle;
}

static bool is_idle(void)
{
    bool (*test)(void) = idle_test;
    return !test || test();
}

/* False if no free had been put off. The thread then ends. */
static bool free_one_deferred(bool is_thread)
{
    pthread_mutex_lock(&lock);
    deferred *taken = newest;
    if (taken)
        newest = taken->next;
    else if (is_thread)
        has_thread = false;
    pthread_mutex_unlock(&lock);
    if (!taken)
        return false;
    free_now(&taken->block);
    free(taken);
    return true;
}

void ost_cuda_finish_frees(void)
{
    while (free_one_deferred(false))
        continue;
}

static void *run(void *unused)
{
    do {
        while (!is_idle())
            ost_sleep(POLL);
    } while (free_one_deferred(true));
    return unused;
}

/* It avoids a stream's memory pool, which other GPUs cannot reach unless they are given access. */
ost_status ost_cuda_allocate(int32_t device, size_t bytes, char **memory, ost_error *error)
{
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    CUdeviceptr address = 0;
    CUresult result = ost_cuda.cuMemAlloc_v2(&address, bytes);
    if (result == OST_CU_ERROR_OUT_OF_MEMORY) {
        ost_cuda_finish_frees();
        result = ost_cuda.cuMemAlloc_v2(&address, bytes);
    }
    ost_cuda_scope_leave(&scope, OST_OK);
    *memory = (char *)address;
    if (result == OST_CU_ERROR_OUT_OF_MEMORY)
        return ost_fail(error, OST_ERR_MEMORY,
                        "CUDA device %d has no room for %zu bytes; if a framework's cache holds "
                        "the memory, empty it first, as torch.cuda.empty_cache() does",
                        device, bytes);
    return ost_cuda_check(result, "cuMemAlloc", error);
}

void ost_cuda_free(ost_cuda_block block)
{
    deferred *added = is_idle() ? NULL : malloc(sizeof *added);
    if (!added) {
        free_now(&block);
        return;
    }
    pthread_mutex_lock(&lock);
    *added = (deferred){newest, block};
    newest = added;
    if (!has_thread)
        has_thread = ost_thread_start(NULL, "ost-cuda-free", run, NULL, &(ost_error){0}) == OST_OK;
    pthread_mutex_unlock(&lock);
}
