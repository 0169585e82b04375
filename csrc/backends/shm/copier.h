/* Copying into and out of shared memory, through the caches or past them.
 *
 * Overwriting lines that another core has read is quickest through the caches if the two cores
 * share one, and up to three times quicker past them if they do not. Ranks move between cores, and
 * virtual cores between real ones, so a writer keeps timing both ways. Readers need not know its
 * choice. */
#ifndef OST_BACKENDS_SHM_COPIER_H
#define OST_BACKENDS_SHM_COPIER_H

#include "op/copying.h"
#include "op/reduce.h"

/* Zeroed, it is ready. */
typedef struct {
    int32_t votes;       /* above 0, it writes past the caches */
    int32_t until_trial; /* copies */
    size_t timed_bytes;  /* of the copy before a trial, made the usual way; else 0 */
    int64_t timed_ticks;
} ost_shm_copier;

void ost_shm_copy_in_bulk(ost_shm_copier *copier, char *to, const char *from, size_t bytes);

/* Into a buffer that others have read since this rank last touched it. */
static inline void ost_shm_copy_in(ost_shm_copier *copier, char *to, const char *from, size_t bytes)
{
    enum { WORTH_A_CHOICE = 4096 };
    if (bytes < WORTH_A_CHOICE)
        ost_copy(to, from, bytes);
    else
        ost_shm_copy_in_bulk(copier, to, from, bytes);
}

/* Into an output, where all members' outputs come to `total` bytes. What cannot stay in cache
 * anyway is not fetched just to be overwritten. */
static inline void ost_shm_copy_out(char *to, const char *from, size_t bytes, size_t total)
{
    enum { BEYOND_CACHES = 32 << 20 };
    if (total < BEYOND_CACHES)
        ost_copy(to, from, bytes);
    else
        ost_copy_past_caches(to, from, bytes);
}

#endif
