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

/* The sequence number, the call and a short message share a cache line, so a reader gets all three
 * in one miss and comparing calls costs next to nothing. Larger data follows this header. */
typedef struct {
    _Alignas(OST_SHM_ALIGNMENT) _Atomic uint64_t sequence; /* stored last */
    ost_call call;
    char inline_data[OST_SHM_INLINE_BYTES];
    /* The last sequence number with which the slot held addresses of shared tensors in place of
     * data. Only large calls touch this cache line. */
    uint64_t offered_in;
} ost_shm_slot;

static inline char *ost_shm_slot_body(ost_shm_slot *slot)
{
    return (char *)(slot + 1);
}

/* Fetches a slot's header for writing ahead of its next use. All members must have finished reading
 * the slot. */
static inline void ost_shm_slot_prefetch(const ost_shm_slot *slot)
{
#if defined(__x86_64__)
    __asm__("prefetchw (%0)" : : "r"(slot)); /* the builtin needs a flag to mean this */
#else
    __builtin_prefetch(slot, 1);
#endif
}

/* The address of a chunk of `bytes` in the slot. */
static inline char *ost_shm_slot_data(ost_shm_slot *slot, size_t bytes)
{
    return bytes <= sizeof slot->inline_data ? slot->inline_data : ost_shm_slot_body(slot);
}

/* The length of the chunk at `offset` when `total` bytes are cut into chunks of `chunk`. */
static inline size_t ost_shm_chunk_bytes(size_t total, size_t offset, size_t chunk)
{
    return offset >= total ? 0 : total - offset < chunk ? total - offset : chunk;
}

#endif
