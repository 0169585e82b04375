/* A cache of the blocks of peers' arenas that this rank has mapped, for zero_copy.c. */
#ifndef OST_BACKENDS_SHM_PEER_MAPPINGS_H
#define OST_BACKENDS_SHM_PEER_MAPPINGS_H

#include "bootstrap/arena.h"

/* The mappings of one peer. A zeroed one is empty. */
typedef struct {
    struct ost_shm_mapping *items;
    size_t count;
    char *tensor; /* what ost_shm_peer_mappings_map found last */
} ost_shm_peer_mappings;

/* Sets `tensor`, or returns false if the address cannot be mapped. */
bool ost_shm_peer_mappings_map(ost_shm_peer_mappings *mappings, const ost_arena_address *address);
void ost_shm_peer_mappings_free(ost_shm_peer_mappings *mappings);

#endif
