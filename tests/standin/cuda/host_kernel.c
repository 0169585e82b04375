/* Kernels from the stand-in NVRTC. A launch is first run without its data, to learn what each block
 * touches, which must be known when it is queued. */
#include "driver.h"

#include <dlfcn.h>

#include "../nvrtc/host_kernel.h"

enum { MAX_PARAMETER_BYTES = 4096 };

typedef struct {
    standin_work work;
    const host_kernel *kernel;
    unsigned count, threads;
    _Alignas(16) char parameter[MAX_PARAMETER_BYTES];
    host_block blocks[];
} host_launch;

typedef struct {
    host_reach *reach;
    unsigned block;
    bool write;
} touch;

bool host_image_is(const char *image)
{
    return strncmp(image, HOST_IMAGE_MARK, strlen(HOST_IMAGE_MARK)) == 0;
}

CUresult host_image_load(const char *image, void **library)
{
    const char *target = image + strlen(HOST_IMAGE_MARK);
    char *rest;
    const long capability = strtol(strchr(target, '_') + 1, &rest, 10);
    const bool is_cubin = strncmp(target, "sm_", 3) == 0;
    if (capability > CAPABILITY || (is_cubin && capability / 10 != CAPABILITY / 10))
        return standin_refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "%s is for another GPU", image);
    if (!(*library = dlopen(rest + 1, RTLD_NOW | RTLD_LOCAL)))
        return standin_refuse(CUDA_ERROR_INVALID_IMAGE, "%s", dlerror());
    return CUDA_SUCCESS;
}

const void *host_kernel_find(void *library, const char *name)
{
    char symbol[256];
    snprintf(symbol, sizeof symbol, HOST_KERNEL_PREFIX "%s", name);
    return dlsym(library, symbol);
}

static void run(standin_work *work)
{
    host_launch *launch = (host_launch *)work;
    for (unsigned i = 0; i < launch->count; i++)
        launch->kernel->run(launch->parameter, i, launch->threads, &launch->blocks[i], false);
}

static int by_address(const void *one, const void *other)
{
    const uintptr_t a = ((const touch *)one)->reach->begin,
                    b = ((const touch *)other)->reach->begin;
    return (a > b) - (a < b);
}

static bool blocks_are_apart(const char *name, const touch *sorted, size_t count)
{
    for (const touch *one = sorted; one < sorted + count; one++)
        for (const touch *other = one + 1;
             other < sorted + count && other->reach->begin < one->reach->end; other++)
            if (one->block != other->block && (one->write || other->write))
                return standin_refuse(false,
                                      "race: blocks %u and %u of %s share memory that one writes",
                                      one->block, other->block, name);
    return true;
}

/* Adjacent ranges become one, as the check for races takes time for each pair of them. */
static bool hold_ranges(const char *name, const touch *sorted, size_t count, bool write,
                        standin_work *work)
{
    standin_range *last = NULL;
    for (const touch *each = sorted; each < sorted + count; each++) {
        standin_range range;
        if (each->write != write)
            continue;
        if (!standin_range_find(name, (void *)each->reach->begin,
                                each->reach->end - each->reach->begin, write,
                                standin_current_device(), &range))
            return false;
        each->reach->bytes = range.bytes;
        if (last && last->block == range.block && last->offset + last->size == range.offset) {
            last->size += range.size;
        } else {
            standin_range_hold(&range);
            STANDIN_PUSH(work->ranges, range);
            last = &work->ranges.items[work->ranges.count - 1];
        }
    }
    return true;
}

static bool dry_run(const char *name, host_launch *launch)
{
    touch *touches = standin_alloc((size_t)launch->count * 2 * HOST_REACHES * sizeof *touches);
    size_t count = 0;
    bool misaligned = false;
    for (unsigned i = 0; i < launch->count; i++) {
        host_block *block = &launch->blocks[i];
        block->allocation_of = memory_allocation_of;
        launch->kernel->run(launch->parameter, i, launch->threads, block, true);
        misaligned |= block->misaligned;
        for (int write = 0; write < 2; write++)
            for (int k = 0; k < HOST_REACHES && block->reach[write][k].end; k++)
                touches[count++] = (touch){&block->reach[write][k], i, write};
    }
    qsort(touches, count, sizeof *touches, by_address);
    if (misaligned)
        standin_violation("%s: an address is misaligned", name);
    const bool fits = !misaligned && hold_ranges(name, touches, count, false, &launch->work) &&
                      hold_ranges(name, touches, count, true, &launch->work) &&
                      blocks_are_apart(name, touches, count);
    free(touches);
    return fits;
}

CUresult host_kernel_launch(const char *name, const void *found, unsigned blocks, unsigned threads,
                            const void *parameter, stream *queue)
{
    const host_kernel *kernel = found;
    if (threads > kernel->most_threads || kernel->parameter_bytes > MAX_PARAMETER_BYTES)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE,
                              "%s: cannot run %u threads with a parameter of %zu bytes", name,
                              threads, kernel->parameter_bytes);
    host_launch *launch = standin_alloc(sizeof *launch + blocks * sizeof *launch->blocks);
    *launch = (host_launch){.work.run = run, .kernel = kernel, .count = blocks, .threads = threads};
    memcpy(launch->parameter, parameter, kernel->parameter_bytes);
    if (dry_run(name, launch))
        return stream_submit(name, queue, &launch->work, NULL);
    work_release(&launch->work);
    return CUDA_ERROR_ILLEGAL_ADDRESS;
}
