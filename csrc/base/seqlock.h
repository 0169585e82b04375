/* A seqlock: a value in shared memory that is replaced as a whole, and that readers copy without
 * taking a lock.
 *
 * A writer may die or be stopped halfway, so a reader gives up after a few tries. */
#ifndef OST_BASE_SEQLOCK_H
#define OST_BASE_SEQLOCK_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The type's size is a multiple of 4. The version is 0 at first, and odd during a write. */
#define OST_SEQLOCKED(type)       \
    struct {                      \
        _Atomic uint32_t version; \
        type value;               \
    }

void ost_seqlock_write_bytes(_Atomic uint32_t *version, void *shared, const void *value,
                             size_t bytes);
bool ost_seqlock_read_bytes(const _Atomic uint32_t *version, const void *shared, void *copy,
                            size_t bytes);

/* Any thread of the owning process may write. */
#define ost_seqlock_write(place, from) \
    ost_seqlock_write_bytes(&(place)->version, &(place)->value, (from), sizeof(place)->value)

/* False if nothing has been written yet, or if no consistent copy could be made. */
#define ost_seqlock_read(place, copy) \
    ost_seqlock_read_bytes(&(place)->version, &(place)->value, (copy), sizeof(place)->value)

#endif
