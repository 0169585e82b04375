/* Allocations, and the check that their uses are ordered.
 *
 * Device pointers lead into an inaccessible mapping and are never reused. The bytes live
 * elsewhere, for as long as any work refers to them. */
#include "driver.h"

#include <sys/mman.h>

static const size_t ARENA_BYTES = (size_t)1 << 38U, DEVICE_BYTES = (size_t)1 << 34U;
enum { ALIGNMENT = 256 };

typedef struct {
    const char *user;
    size_t begin, end;
    bool write;
    int lane;
    uint64_t time;
} use;

typedef struct standin_block {
    uintptr_t address;
    size_t size;
    char *bytes;
    int device, references;
    bool freed;
    bool in_graph; /* allocated by a graph, so made anew at each launch */
    STANDIN_LIST(use) uses;
} block;

typedef struct {
    char *bytes;
    size_t size;
} pinned_block;

static uintptr_t arena;
static size_t arena_used;
static STANDIN_LIST(block *) live; /* by address */
static STANDIN_LIST(pinned_block) pinned;

bool memory_is_device(const void *pointer)
{
    return arena && (uintptr_t)pointer - arena < ARENA_BYTES;
}

/* The number of live blocks that start at or below `address`. */
static size_t blocks_up_to(uintptr_t address)
{
    size_t low = 0, high = live.count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (live.items[middle]->address <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static block *block_at(uintptr_t address)
{
    const size_t count = blocks_up_to(address);
    block *last = count ? live.items[count - 1] : NULL;
    return last && address - last->address < last->size ? last : NULL;
}

uintptr_t memory_allocation_of(uintptr_t address)
{
    const size_t count = blocks_up_to(address);
    return count ? live.items[count - 1]->address : 0;
}

bool standin_range_find(const char *user, const void *pointer, size_t size, bool write, int device,
                        standin_range *range)
{
    *range = (standin_range){.user = user};
    if (!size)
        return true;
    if (!memory_is_device(pointer))
        return standin_refuse(false, "%s: %p is a host pointer", user, pointer);
    block *owner = block_at((uintptr_t)pointer);
    if (!owner)
        return standin_refuse(false, "%s: %p is freed or out of bounds", user, pointer);
    const size_t offset = (uintptr_t)pointer - owner->address;
    if (size > owner->size - offset)
        return standin_refuse(
            false, "%s: %zu bytes at offset %zu are out of bounds in an allocation of %zu", user,
            size, offset, owner->size);
    if (device >= 0 && owner->device != device)
        return standin_refuse(false, "%s: %p is on device %d, not on device %d", user, pointer,
                              owner->device, device);
    *range = (standin_range){user, owner, offset, size, write, owner->bytes + offset};
    return true;
}

void standin_range_hold(const standin_range *range)
{
    if (range->block)
        range->block->references++;
}

void standin_range_release(const standin_range *range)
{
    block *owner = range->block;
    if (!owner || --owner->references)
        return;
    free(owner->uses.items);
    free(owner->bytes);
    free(owner);
}

static void check_use(const standin_range *range, const vector_clock *clock)
{
    if (range->block->freed && !range->block->in_graph)
        standin_violation("%s: uses memory that has been freed", range->user);
    STANDIN_EACH (earlier, range->block->uses) {
        const bool overlap =
            earlier->begin < range->offset + range->size && range->offset < earlier->end;
        if (overlap && (earlier->write || range->write) &&
            clock->seen[earlier->lane] < earlier->time) {
            standin_violation("race: %s %s memory that %s %s, and nothing orders them", range->user,
                              range->write ? "writes" : "reads", earlier->user,
                              earlier->write ? "writes" : "reads");
            return;
        }
    }
}

static void remember_use(block *owner, use latest)
{
    size_t kept = 0;
    STANDIN_EACH (earlier, owner->uses) {
        const bool covered = latest.begin <= earlier->begin && earlier->end <= latest.end;
        const bool replaced = latest.write || (!earlier->write && earlier->lane == latest.lane);
        if (!(covered && replaced) && host_clock.seen[earlier->lane] < earlier->time)
            owner->uses.items[kept++] = *earlier;
    }
    owner->uses.count = kept;
    STANDIN_PUSH(owner->uses, latest);
}

void memory_record_uses(const standin_work *work, const vector_clock *clock, int lane,
                        uint64_t time)
{
    STANDIN_EACH (range, work->ranges)
        if (range->block)
            check_use(range, clock);
    STANDIN_EACH (range, work->ranges)
        if (range->block)
            remember_use(range->block,
                         (use){range->user, range->offset, range->offset + range->size,
                               range->write, lane, time});
}

static standin_range whole(const char *user, block *owner)
{
    return (standin_range){user, owner, 0, owner->size, true, owner->bytes};
}

static void poison(standin_work *work)
{
    memset(work->ranges.items->bytes, STANDIN_POISON, work->ranges.items->size);
}

static CUresult submit_poison(const char *user, stream *queue, block *owner)
{
    standin_work *work = standin_alloc(sizeof *work);
    work->run = poison;
    STANDIN_PUSH(work->ranges, whole(user, owner));
    standin_range_hold(work->ranges.items);
    return stream_submit(user, queue, work, NULL);
}

static CUresult allocate(const char *call, size_t size, CUdeviceptr *pointer)
{
    if (!size)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: the size is 0", call);
    if (!arena) {
        void *mapping =
            mmap(NULL, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (mapping == MAP_FAILED)
            return CUDA_ERROR_OUT_OF_MEMORY;
        arena = (uintptr_t)mapping;
    }
    const size_t padded = (size / ALIGNMENT + 2) * ALIGNMENT;
    if (size > DEVICE_BYTES || padded > ARENA_BYTES - arena_used)
        return CUDA_ERROR_OUT_OF_MEMORY;
    block *fresh = standin_alloc(sizeof *fresh);
    *fresh = (block){.address = arena + arena_used,
                     .size = size,
                     .bytes = standin_alloc(size),
                     .device = standin_current_device(),
                     .references = 1};
    memset(fresh->bytes, STANDIN_POISON, size);
    arena_used += padded;
    STANDIN_PUSH(live, fresh);
    standin_count("allocations", 1);
    standin_count("bytes_allocated", (long)size);
    *pointer = fresh->address;
    return CUDA_SUCCESS;
}

static CUresult find_allocation(const char *call, CUdeviceptr pointer, block **found)
{
    *found = block_at(pointer);
    if (!*found || (*found)->address != pointer)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: %#llx is not a live allocation", call,
                              pointer);
    return context_require(call, (*found)->device);
}

static void retire(block *dead)
{
    for (size_t i = blocks_up_to(dead->address); i < live.count; i++)
        live.items[i - 1] = live.items[i];
    live.count--;
    dead->freed = true;
    standin_count("allocations", -1);
    standin_range_release(&(standin_range){.block = dead});
}

CUresult cuMemAlloc_v2(CUdeviceptr *dptr, size_t bytesize)
{
    DRIVER_CALL;
    STANDIN_TRY(context_require(__func__, -1));
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    return allocate(__func__, bytesize, dptr);
}

static CUresult free_block(const char *call, CUdeviceptr pointer, bool waits)
{
    if (!pointer)
        return CUDA_SUCCESS;
    block *dead;
    STANDIN_TRY(find_allocation(call, pointer, &dead));
    STANDIN_TRY(capture_forbid_unsafe(call));
    if (waits)
        streams_wait();
    const standin_range range = whole(call, dead);
    check_use(&range, &host_clock);
    memset(dead->bytes, STANDIN_POISON, dead->size);
    retire(dead);
    return CUDA_SUCCESS;
}

/* It waits for the device, as the real call does, and so for any kernel that waits for a peer. */
CUresult cuMemFree_v2(CUdeviceptr dptr)
{
    DRIVER_CALL;
    return free_block(__func__, dptr, true);
}

CUresult standin_unmap(CUdeviceptr pointer)
{
    DRIVER_CALL;
    return free_block(__func__, pointer, false);
}

static CUresult allocate_on_stream(const char *call, CUdeviceptr *pointer, size_t size,
                                   CUstream handle)
{
    stream *queue;
    STANDIN_TRY(stream_find(call, handle, &queue));
    if (!queue->capture)
        STANDIN_TRY(capture_forbid_unsafe(call));
    if (standin_settings.cache_fills_device)
        return CUDA_ERROR_OUT_OF_MEMORY;
    STANDIN_TRY(allocate(call, size, pointer));
    block *fresh = live.items[live.count - 1];
    fresh->in_graph = queue->capture != NULL;
    return submit_poison(call, queue, fresh);
}

CUresult cuMemAllocAsync(CUdeviceptr *dptr, size_t bytesize, CUstream hStream)
{
    DRIVER_CALL;
    return allocate_on_stream(__func__, dptr, bytesize, hStream);
}

struct CUmemPoolHandle_st {
    int device;
    bool orders_streams;
    struct CUmemPoolHandle_st *next;
};

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *poolProps)
{
    DRIVER_CALL;
    static CUmemoryPool pools;
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    CUmemPoolProps plain;
    memset(&plain, 0, sizeof plain);
    plain.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    plain.location =
        (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = poolProps->location.id};
    if (memcmp(&plain, poolProps, sizeof plain) != 0)
        return standin_refuse(CUDA_ERROR_NOT_SUPPORTED, "%s: only a plain pool is modelled",
                              __func__);
    *pool = standin_alloc(sizeof **pool);
    **pool = (struct CUmemPoolHandle_st){plain.location.id, true, pools};
    pools = *pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value)
{
    DRIVER_CALL;
    if (attr == CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES)
        pool->orders_streams = *(const int *)value != 0;
    else if (attr != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
        return standin_refuse(CUDA_ERROR_NOT_SUPPORTED, "%s: attribute %d is not modelled",
                              __func__, attr);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *dptr, size_t bytesize, CUmemoryPool pool,
                                 CUstream hStream)
{
    DRIVER_CALL;
    STANDIN_TRY(context_require(__func__, pool->device));
    if (pool->orders_streams)
        standin_violation("%s: the pool may make this stream wait for one that waits for a peer",
                          __func__);
    return allocate_on_stream(__func__, dptr, bytesize, hStream);
}

CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream)
{
    DRIVER_CALL;
    stream *queue;
    block *dead;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    STANDIN_TRY(find_allocation(__func__, dptr, &dead));
    if (queue->capture && !dead->in_graph)
        return capture_break(queue->capture, CUDA_ERROR_INVALID_VALUE, __func__,
                             "a graph can free only what a graph allocated");
    if (!queue->capture)
        STANDIN_TRY(capture_forbid_unsafe(__func__));
    STANDIN_TRY(submit_poison(__func__, queue, dead));
    retire(dead);
    return CUDA_SUCCESS;
}

/* What a caching allocator's next customer may do to a block: overwrite it, on its own stream. */
__attribute__((visibility("default"))) CUresult standin_recycle(CUdeviceptr pointer,
                                                                CUstream handle)
{
    DRIVER_CALL;
    stream *queue;
    block *owner;
    STANDIN_TRY(stream_find(__func__, handle, &queue));
    STANDIN_TRY(find_allocation(__func__, pointer, &owner));
    return submit_poison("the reuse of a released tensor", queue, owner);
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    DRIVER_CALL;
    const block *owner = block_at(ptr);
    if (!owner)
        return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)data = owner->device;
    else if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)data = CU_MEMORYTYPE_DEVICE;
    else
        return standin_refuse(CUDA_ERROR_NOT_SUPPORTED, "%s: attribute %d is not modelled",
                              __func__, attribute);
    return CUDA_SUCCESS;
}

bool standin_is_pinned(const void *pointer, size_t size)
{
    STANDIN_EACH (entry, pinned) {
        const size_t offset = (uintptr_t)pointer - (uintptr_t)entry->bytes;
        if (offset < entry->size && size <= entry->size - offset)
            return true;
    }
    return false;
}

CUresult cuMemAllocHost_v2(void **pp, size_t bytesize)
{
    DRIVER_CALL;
    STANDIN_TRY(context_require(__func__, -1));
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    *pp = memset(standin_alloc(bytesize), STANDIN_POISON, bytesize);
    STANDIN_PUSH(pinned, (pinned_block){*pp, bytesize});
    standin_count("host_allocations", 1);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p)
{
    DRIVER_CALL;
    STANDIN_TRY(context_require(__func__, -1));
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    STANDIN_EACH (entry, pinned) {
        if (entry->bytes == p) {
            *entry = pinned.items[--pinned.count];
            free(p);
            standin_count("host_allocations", -1);
            return CUDA_SUCCESS;
        }
    }
    return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: %p is not a live allocation", __func__, p);
}
