#include "backends/shm/peer_mappings.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct ost_shm_mapping {
    uint64_t block_start;
    ost_segment segment;
} mapping;

/* Linux allows a process about 65,000 mappings. */
enum { MOST_PER_MEMBER = 512, MOST_IN_PROCESS = 8192 };
static _Atomic int mapped_in_process;

static void unmap(ost_shm_peer_mappings *mappings, size_t index)
{
    ost_segment_detach(&mappings->items[index].segment);
    mappings->items[index] = mappings->items[--mappings->count];
    mapped_in_process--;
}

/* A freed block has no pages. Unmapping a live block by mistake only costs mapping it again. */
static bool seems_freed(const mapping *candidate)
{
    unsigned char state = 0;
    mincore(candidate->segment.base, 1, &state);
    return !(state & 1U);
}

static bool holds(const mapping *candidate, const char *tensor)
{
    return (uintptr_t)tensor - (uintptr_t)candidate->segment.base < candidate->segment.bytes;
}

static bool is_full(const ost_shm_peer_mappings *mappings)
{
    return mappings->count == MOST_PER_MEMBER || mapped_in_process >= MOST_IN_PROCESS;
}

static bool make_room(ost_shm_peer_mappings *mappings, const char *kept)
{
    for (size_t i = mappings->count; i-- > 0;)
        if (!holds(&mappings->items[i], kept) && seems_freed(&mappings->items[i]))
            unmap(mappings, i);
    /* Evicts the newest, so that a training step with too many tensors still finds most of them
     * mapped. */
    for (size_t i = mappings->count; i-- > 0 && is_full(mappings);)
        if (!holds(&mappings->items[i], kept))
            unmap(mappings, i);
    if (!mappings->items)
        mappings->items = calloc(MOST_PER_MEMBER, sizeof(mapping));
    return mappings->items && !is_full(mappings);
}

static const mapping *find_or_map(ost_shm_peer_mappings *mappings, const ost_arena_address *address,
                                  const char *kept)
{
    for (size_t i = 0; i < mappings->count; i++)
        if (mappings->items[i].block_start == address->block_start &&
            mappings->items[i].segment.bytes == address->block_pages * (size_t)getpagesize())
            return &mappings->items[i];
    ost_segment segment;
    if (!make_room(mappings, kept) || !ost_arena_map(address, &segment))
        return NULL;
    mapped_in_process++;
    mappings->items[mappings->count] = (mapping){address->block_start, segment};
    return &mappings->items[mappings->count++];
}

bool ost_shm_peer_mappings_map(ost_shm_peer_mappings *mappings, const ost_arena_address *address,
                               const char *kept, char **tensor)
{
    const mapping *found = address->pid ? find_or_map(mappings, address, kept) : NULL;
    *tensor = found ? (char *)found->segment.base + (address->start - address->block_start) : NULL;
    return found || address->pid == 0;
}

void ost_shm_peer_mappings_free(ost_shm_peer_mappings *mappings)
{
    while (mappings->count > 0)
        unmap(mappings, mappings->count - 1);
    free(mappings->items);
}

ost_shm_range ost_shm_whole_pages(const ost_arena_address *address, size_t bytes)
{
    const size_t page = (size_t)getpagesize(), offset = -address->start % page;
    return bytes < offset + page ? (ost_shm_range){0}
                                 : (ost_shm_range){offset, (bytes - offset) / page * page};
}
