/* Writes data through a window, so that the checksums cover exactly the bytes written. */
#include "checkpoint/write.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/checksums.h"

/* Small enough to stay in the processor's cache from the copy to the checksums to the write. */
enum { WINDOW_BYTES = 64 * OST_CHECKSUM_BLOCK };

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

int ost_write_with_checksums(int file, int64_t offset, const char *data, size_t bytes,
                             uint32_t *sums)
{
    char *window = malloc(WINDOW_BYTES);
    int failure = window ? 0 : ENOMEM;
    for (size_t at = 0; !failure && at < bytes; at += WINDOW_BYTES) {
        const size_t length = bytes - at < WINDOW_BYTES ? bytes - at : WINDOW_BYTES;
        memcpy(window, data + at, length);
        ost_checksums(window, length, false, sums + at / OST_CHECKSUM_BLOCK);
        failure = write_all(file, offset + (int64_t)at, window, length);
    }
    free(window);
    return failure;
}
