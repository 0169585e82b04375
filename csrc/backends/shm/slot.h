/* A buffer in shared memory that one rank writes and others read. */
#ifndef OST_BACKENDS_SHM_SLOT_H
#define OST_BACKENDS_SHM_SLOT_H

#include <stdatomic.h>

#include "op/call.h"

/* Two cache lines: processors fetch lines in such pairs, so a single one would still be shared. */
enum { OST_SHM_ALIGNMENT = 128 };
enum { OST_SHM_INLINE_BYTES = 32 };
/* For each member. With less, a second copy costs less than agreeing on zero-copy. */
enum { OST_SHM_ZERO_COPY_BYTES = 32 << 10 };

/* How a one-way transfer is cut, and where its chunks lie. The sender chooses. */
typedef struct {
    size_t bytes;
    bool is_in_pair_buffer; /* end to end, and not in the slots */
} ost_shm_chunking;

/* The sequence number, the call and a short message share a cache line, so a reader gets all three
 * in one miss and comparing calls costs next to nothing. Larger data follows this header. */
typedef struct {
    _Alignas(OST_SHM_ALIGNMENT) _Atomic uint64_t sequence; /* stored last */
    ost_call call;
    union {
        char inline_data[OST_SHM_INLINE_BYTES];
        ost_shm_chunking chunking; /* with the first chunk, if that does not fit in here */
    };
    /* The last sequence number with which the slot held addresses of shared tensors in place of
     * data. Only large calls touch this cache line. */
    uint64_t offered_in;
    uint64_t fake_in; /* likewise, the last with which the call had a fake tensor */
} ost_shm_slot;

static inline char *ost_shm_slot_body(ost_shm_slot *slot)
{
    return (char *)(slot + 1);
}

/* The address of a chunk of `bytes` in the slot. */
static inline char *ost_shm_slot_data(ost_shm_slot *slot, size_t bytes)
{
    return bytes <= sizeof slot->inline_data ? slot->inline_data : ost_shm_slot_body(slot);
}

/* The chunk of a one-way transfer, up to `capacity`. Small chunks let the reader start sooner. But
 * ranks that share a core pay for a switch whenever the buffers are full. */
static inline size_t ost_shm_choose_chunk(size_t total, size_t capacity, bool shares_core)
{
    enum { FINEST_BYTES = 16 << 10, WANTED_CHUNKS = 8 };
    const size_t chunk = (total / WANTED_CHUNKS + FINEST_BYTES - 1) / FINEST_BYTES * FINEST_BYTES;
    return shares_core || chunk == 0 || chunk > capacity ? capacity : chunk;
}

/* The length of the chunk at `offset` when `total` bytes are cut into chunks of `chunk`. */
static inline size_t ost_shm_chunk_bytes(size_t total, size_t offset, size_t chunk)
{
    return offset >= total ? 0 : total - offset < chunk ? total - offset : chunk;
}

#endif
