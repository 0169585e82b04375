/* The blocks of other members' arenas that this rank has mapped. */
#ifndef OST_BACKENDS_SHM_WINDOWS_H
#define OST_BACKENDS_SHM_WINDOWS_H

#include "bootstrap/arena.h"

/* Onto one member. Zeroed, it is empty. */
typedef struct {
    struct ost_shm_window *items;
    size_t count;
    char *tensor; /* what ost_shm_windows_reach found last */
} ost_shm_windows;

/* Sets `tensor`, or returns false if the address cannot be mapped. */
bool ost_shm_windows_reach(ost_shm_windows *windows, const ost_arena_address *address);
void ost_shm_windows_close(ost_shm_windows *windows);

#endif
