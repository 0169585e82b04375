/* Writes a range of a saved part to its file. */
#ifndef OST_CHECKPOINT_WRITE_H
#define OST_CHECKPOINT_WRITE_H

#include <stddef.h>
#include <stdint.h>

/* Writes at `offset`, and fills ost_checksum_count(bytes) sums. They are those of the bytes that
 * were written, even if another thread changes `data` meanwhile. Returns 0, or an errno. */
int ost_write_with_checksums(int file, int64_t offset, const char *data, size_t bytes,
                             uint32_t *sums);

#endif
