/* Zeroed memory that processes share by passing a descriptor.
 *
 * It has no name in any file system: it needs no room in /dev/shm and ends with its last user,
 * however that user ends. A forked child does not inherit it. */
#ifndef OST_BASE_SEGMENT_H
#define OST_BASE_SEGMENT_H

#include <stdbool.h>

#include "base/error.h"

typedef struct {
    void *base; /* NULL if there is none */
    size_t bytes;
} ost_segment;

/* Reserves the memory now, so that running out of it is an error here rather than a SIGBUS later.
 * The caller closes `*descriptor`. If `descriptor` is NULL the memory is private. */
OST_CHECKED ost_status ost_segment_create(ost_segment *segment, size_t bytes, int *descriptor,
                                          ost_error *error);
OST_CHECKED ost_status ost_segment_attach(ost_segment *segment, size_t bytes, int descriptor,
                                          ost_error *error);
/* Maps only the first `bytes`, which must exist. */
OST_CHECKED ost_status ost_segment_map(ost_segment *segment, size_t bytes, int descriptor,
                                       ost_error *error);
OST_CHECKED ost_status ost_segment_map_part(ost_segment *segment, size_t start, size_t bytes,
                                            int descriptor, ost_error *error);
void ost_segment_detach(ost_segment *segment);

/* Gives that stretch of a file its pages, and grows the file to hold it. */
OST_CHECKED ost_status ost_segment_reserve(int descriptor, size_t start, size_t bytes,
                                           ost_error *error);
/* The OST_ERR_BACKEND for a `call` that has just failed and set errno. */
ost_status ost_segment_fail(size_t bytes, const char *call, ost_error *error);

#endif
