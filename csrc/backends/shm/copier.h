/* Copying into and out of shared memory, through the caches or past them (non-temporal stores).
 *
 * Overwriting lines that another core has read is fastest through the caches if the two cores share
 * one, and up to three times faster past them if they do not. Ranks migrate between cores, and
 * virtual cores between real ones, so a writer keeps timing both methods. Readers need not know
 * which it chose. */
#ifndef OST_BACKENDS_SHM_COPIER_H
#define OST_BACKENDS_SHM_COPIER_H

#include "op/copying.h"
#include "op/reduce.h"

/* A zeroed copier is ready for use. */
typedef struct {
    int32_t votes;       /* above 0, it writes past the caches */
    int32_t until_trial; /* copies until both methods are timed again */
    size_t timed_bytes;  /* of the copy before a trial, made the usual way; else 0 */
    int64_t timed_ticks;
} ost_shm_copier;

void ost_shm_copy_in_bulk(ost_shm_copier *copier, char *to, const char *from, size_t bytes);

/* Copies into a buffer that other ranks have read since this rank last touched it. */
static inline void ost_shm_copy_in(ost_shm_copier *copier, char *to, const char *from, size_t bytes)
{
    enum { MIN_BULK_BYTES = 4096 };
    if (bytes < MIN_BULK_BYTES)
        ost_copy(to, from, bytes);
    else
        ost_shm_copy_in_bulk(copier, to, from, bytes);
}

/* Copies into an output tensor. `total` is the bytes of all members' outputs: if they cannot stay
 * in cache anyway, they are not fetched just to be overwritten. */
static inline void ost_shm_copy_out(char *to, const char *from, size_t bytes, size_t total)
{
    enum { BEYOND_CACHES = 32 << 20 };
    if (total < BEYOND_CACHES)
        ost_copy(to, from, bytes);
    else
        ost_copy_past_caches(to, from, bytes);
}

#endif
