/* Writes data through a window, so that the checksums cover exactly the bytes written. */
#include "checkpoint/write.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* Writeback starts after each span of this length, not for everything at the end. */
enum { WRITEBACK_BYTES = 8 << 20 };

static int write_all(int file, int64_t offset, const char *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        const ssize_t put = pwrite(file, data + done, bytes - done, offset + (int64_t)done);
        if (put == 0)
            return EIO;
        if (put < 0 && errno != EINTR)
            return errno;
        done += put > 0 ? (size_t)put : 0;
    }
    return 0;
}

int ost_writer_flush(ost_writer *writer)
{
    const int failure = write_all(writer->file, writer->offset, writer->window, writer->used);
    if (failure)
        return failure;
    writer->offset += (int64_t)writer->used;
    writer->used = 0;
    /* Only a hint: without a flag that waits, it leaves any error for fsync to report. */
    for (; writer->started + WRITEBACK_BYTES <= writer->offset; writer->started += WRITEBACK_BYTES)
        sync_file_range(writer->file, writer->started, WRITEBACK_BYTES, SYNC_FILE_RANGE_WRITE);
    return 0;
}

int ost_writer_append(ost_writer *writer, const char *data, size_t bytes, uint32_t *sums)
{
    for (size_t at = 0; at < bytes; at += OST_WRITE_WINDOW) {
        const size_t length = bytes - at < OST_WRITE_WINDOW ? bytes - at : OST_WRITE_WINDOW;
        const int failure = ost_writer_has_room(writer, length) ? 0 : ost_writer_flush(writer);
        if (failure)
            return failure;
        char *copy = memcpy(writer->window + writer->used, data + at, length);
        ost_checksums(copy, length, false, sums + at / OST_CHECKSUM_BLOCK);
        writer->used += length;
    }
    return 0;
}
