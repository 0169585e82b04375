/* For host_time.py: a driver and an NCCL whose calls succeed at once and do nothing, and the
 * exchange table of a tensor on their device. Any function that is not here is `succeed`. */
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "python/tensor/dlpack.h"

enum { OUT_OF_MEMORY = 2, UINT64 = 5 };

static char object; /* stands for every handle */

int succeed(void)
{
    return 0;
}

static int give(int *result, int value)
{
    *result = value;
    return 0;
}

int make_handle(void **handle)
{
    *handle = &object;
    return 0;
}

int give_one(int *count)
{
    return give(count, 1);
}

int give_zero_second(void *first, int *state)
{
    (void)first;
    return give(state, 0);
}

int ncclGetVersion(int *version)
{
    return give(version, 22809);
}

int cuMemAllocHost_v2(void **memory, size_t bytes)
{
    return (*memory = aligned_alloc(64, bytes)) ? 0 : OUT_OF_MEMORY;
}

/* The members' digests add up to zero. */
int ncclAllReduce(const void *input, void *output, size_t count, int type)
{
    (void)input;
    if (type == UINT64)
        memset(output, 0, count * sizeof(uint64_t));
    return 0;
}

static int export_tensor(void *tensor, ost_dl_managed **exported)
{
    static float values[2];
    static int64_t shape[] = {2};
    static ost_dl_managed managed = {.version = {OST_DL_MAJOR_VERSION, 3},
                                     .tensor = {.data = values,
                                                .device_type = OST_DL_CUDA,
                                                .ndim = 1,
                                                .dtype = {OST_DL_FLOAT, 32, 1},
                                                .shape = shape}};
    (void)tensor;
    *exported = &managed;
    return 0;
}

static int current_stream(int32_t device_type, int32_t device, void **stream)
{
    (void)device_type, (void)device;
    *stream = NULL;
    return 0;
}

const ost_dl_exchange exchange = {.version = {OST_DL_MAJOR_VERSION, 3},
                                  .export_tensor = export_tensor,
                                  .current_stream = current_stream};
