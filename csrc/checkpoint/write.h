/* Writes parts to a file, one after another. Small parts share a system call. */
#ifndef OST_CHECKPOINT_WRITE_H
#define OST_CHECKPOINT_WRITE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "checkpoint/checksums.h"

/* Small enough to stay in the processor's cache from the copy to the checksums to the write. */
enum { OST_WRITE_WINDOW = 64 * OST_CHECKSUM_BLOCK };

typedef struct {
    int file;
    int64_t offset;  /* where the window's bytes belong */
    int64_t started; /* writeback has been started up to here */
    size_t used;
    char *window; /* OST_WRITE_WINDOW bytes, which the caller provides */
} ost_writer;

/* Whether appending that much makes no system call. */
static inline bool ost_writer_has_room(const ost_writer *writer, size_t bytes)
{
    return bytes <= OST_WRITE_WINDOW - writer->used;
}

/* Appends data that starts a block of its part, and fills ost_checksum_count(bytes) sums. They are
 * those of the bytes that get written, even if another thread changes `data` meanwhile. Returns 0,
 * or an errno. */
int ost_writer_append(ost_writer *writer, const char *data, size_t bytes, uint32_t *sums);

/* Writes what is left in the window. Returns 0, or an errno. */
int ost_writer_flush(ost_writer *writer);

#endif
