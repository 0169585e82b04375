#include "device/pinned.h"

#include <pthread.h>

#include "device/driver.h"

typedef union pooled {
    union pooled *next;
    char bytes[OST_CUDA_PINNED_BYTES];
} pooled;

enum { LINES_PER_BLOCK = 1024 };

/* The pool is never freed, since freeing pinned memory waits for every running kernel. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pooled *free_lines;

static void push(pooled *first, pooled *last)
{
    pthread_mutex_lock(&lock);
    last->next = free_lines;
    free_lines = first;
    pthread_mutex_unlock(&lock);
}

static pooled *pop(void)
{
    pthread_mutex_lock(&lock);
    pooled *first = free_lines;
    if (first)
        free_lines = first->next;
    pthread_mutex_unlock(&lock);
    return first;
}

ost_status ost_cuda_pinned_acquire(char **line, ost_error *error)
{
    if ((*line = (char *)pop()))
        return OST_OK;
    void *block;
    const CUstreamCaptureMode mode = ost_cuda_begin_relaxed();
    const ost_status status =
        OST_CUDA(error, cuMemAllocHost_v2, &block, LINES_PER_BLOCK * sizeof(pooled));
    ost_cuda_end_relaxed(mode);
    OST_TRY(status);
    pooled *lines = block;
    for (size_t i = 1; i < LINES_PER_BLOCK - 1; i++)
        lines[i].next = &lines[i + 1];
    push(&lines[1], &lines[LINES_PER_BLOCK - 1]);
    *line = block;
    return OST_OK;
}

void ost_cuda_pinned_release(char *line)
{
    push((pooled *)line, (pooled *)line);
}
