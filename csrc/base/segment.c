#include "base/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

ost_status ost_segment_fail(size_t bytes, const char *call, ost_error *error)
{
    return ost_fail(error, OST_ERR_BACKEND, "cannot get %zu bytes of shared memory: %s: %s", bytes,
                    call, strerror(errno));
}

ost_status ost_segment_map_part(ost_segment *segment, size_t start, size_t bytes, int descriptor,
                                ost_error *error)
{
    const int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, descriptor, (off_t)start);
    if (base == MAP_FAILED)
        return ost_segment_fail(bytes, "mmap", error);
    madvise(base, bytes, MADV_DONTFORK);
    *segment = (ost_segment){.base = base, .bytes = bytes};
    return OST_OK;
}

ost_status ost_segment_map(ost_segment *segment, size_t bytes, int descriptor, ost_error *error)
{
    return ost_segment_map_part(segment, 0, bytes, descriptor, error);
}

ost_status ost_segment_reserve(int descriptor, size_t start, size_t bytes, ost_error *error)
{
    /* A step at a time, as a signal undoes the whole of an unfinished call. */
    const size_t step = (size_t)256 << 10U;
    for (size_t done = 0; done < bytes;) {
        const size_t length = bytes - done < step ? bytes - done : step;
        if (fallocate(descriptor, 0, (off_t)(start + done), (off_t)length) == 0)
            done += length;
        else if (errno != EINTR)
            return ost_segment_fail(bytes, "fallocate", error);
    }
    return OST_OK;
}

ost_status ost_segment_create(ost_segment *segment, size_t bytes, int *descriptor, ost_error *error)
{
    if (!descriptor)
        return ost_segment_map(segment, bytes, -1, error);
    const int created = memfd_create("orthostrat", MFD_CLOEXEC);
    if (created < 0)
        return ost_segment_fail(bytes, "memfd_create", error);
    ost_status status = ost_segment_reserve(created, 0, bytes, error);
    if (status == OST_OK)
        status = ost_segment_map(segment, bytes, created, error);
    if (status == OST_OK)
        *descriptor = created;
    else
        close(created);
    return status;
}

ost_status ost_segment_attach(ost_segment *segment, size_t bytes, int descriptor, ost_error *error)
{
    struct stat file;
    if (fstat(descriptor, &file) < 0)
        return ost_segment_fail(bytes, "fstat", error);
    if ((size_t)file.st_size != bytes)
        return ost_fail(error, OST_ERR_BACKEND,
                        "a peer shares %zu bytes of memory where this rank expects %zu; do all "
                        "ranks run the same version of orthostrat, with the same setting of check?",
                        (size_t)file.st_size, bytes);
    return ost_segment_map(segment, bytes, descriptor, error);
}

void ost_segment_detach(ost_segment *segment)
{
    if (segment->base)
        munmap(segment->base, segment->bytes);
    segment->base = NULL;
}
