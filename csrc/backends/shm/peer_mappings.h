/* A cache of the blocks of peers' arenas that this rank has mapped, for zero-copy. */
#ifndef OST_BACKENDS_SHM_PEER_MAPPINGS_H
#define OST_BACKENDS_SHM_PEER_MAPPINGS_H

#include "bootstrap/arena.h"

/* The mappings of one peer. A zeroed one is empty. */
typedef struct {
    struct ost_shm_mapping *items;
    size_t count;
} ost_shm_peer_mappings;

/* Sets `tensor`, to NULL for an address that is all zero, or returns false if the address cannot be
 * mapped. Of the tensors that earlier calls found, only `kept` stays valid. */
bool ost_shm_peer_mappings_map(ost_shm_peer_mappings *mappings, const ost_arena_address *address,
                               const char *kept, char **tensor);
void ost_shm_peer_mappings_free(ost_shm_peer_mappings *mappings);

/* Bytes of a tensor. */
typedef struct {
    size_t offset, bytes;
} ost_shm_range;

/* The pages that lie wholly within the `bytes` at `address`. Only those can be withdrawn without
 * harm to other tensors. */
ost_shm_range ost_shm_whole_pages(const ost_arena_address *address, size_t bytes);

#endif
