/* The floor for benchmarks/gpu.py: the NCCL that the process has loaded, called from a C loop. */
#include <dlfcn.h>
#include <stdbool.h>

#include "backends/nccl/nccl_api.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator cannot be parenthesised
#define DECLARE(result, name, parameters) static result(*name) parameters;
OST_NCCL_FUNCTIONS(DECLARE)
OST_CUDA_FUNCTIONS(DECLARE)

static ncclComm_t comm;
static CUevent event;

/* All of these return 0, or the library's error code. */

int bare_load(ncclUniqueId *id, bool makes_id)
{
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);
#define RESOLVE(result, name, parameters) *(void **)&(name) = dlsym(library, #name);
    OST_NCCL_FUNCTIONS(RESOLVE)
    library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    OST_CUDA_FUNCTIONS(RESOLVE)
    return makes_id ? (int)ncclGetUniqueId(id) : 0;
}

int bare_connect(const ncclUniqueId *id, int rank, int size)
{
    const int result = (int)ncclCommInitRankConfig(&comm, size, *id, rank, NULL);
    return result ? result : (int)cuEventCreate(&event, OST_CU_EVENT_DISABLE_TIMING);
}

int bare_all_reduce(float *data, size_t count, int calls, bool records_event)
{
    unsigned result = 0;
    for (int call = 0; call < calls && !result; call++) {
        result = ncclAllReduce(data, data, count, OST_NCCL_FLOAT32, OST_NCCL_SUM, comm, NULL);
        if (records_event && !result)
            result = cuEventRecord(event, NULL);
    }
    return (int)result;
}

int bare_close(void)
{
    return (int)ncclCommDestroy(comm);
}
