/* What the stand-in driver offers to the stand-in NCCL, beside the CUDA API.
 *
 * One lock guards all state of both libraries. Unless a comment says otherwise, every function
 * here is called with it held. */
#ifndef STANDIN_H
#define STANDIN_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(default)
#include <cuda.h>

enum { STANDIN_MAX_DEVICES = 64, STANDIN_POISON = 0xA5 };

/* Tests write these through ctypes. */
extern struct standin_settings {
    int devices;
    int delay_us;          /* before each piece of queued work */
    int report_lost_peers; /* also on one host, where NCCL just hangs */
    int ignore_mismatches; /* calls that differ finish over garbage, as NCCL's may */
    int blocking_queries;  /* cuEventQuery blocks, as behind another thread's wait for the device */
    int cache_fills_device; /* pools have no memory left, but the stand-in's tensors have */
    int capability;         /* what devices report, such as 80; 0 for that of the kernels */
} standin_settings;

extern pthread_mutex_t standin_mutex;

/* Holds the lock until the enclosing block ends. */
#define STANDIN_LOCKED                                                             \
    __attribute__((cleanup(standin_unlock), unused)) const int standin_lock_held = \
        pthread_mutex_lock(&standin_mutex)

static inline void standin_unlock(const int *held)
{
    (void)held;
    pthread_mutex_unlock(&standin_mutex);
}

#define STANDIN_TRY(call)                      \
    do {                                       \
        const __typeof__(call) tried = (call); \
        if (tried)                             \
            return tried;                      \
    } while (0)

/* These abort when memory or threads run out, and need no lock. */
void *standin_alloc(size_t size) __attribute__((returns_nonnull));
void *standin_grow(void *items, size_t count, size_t size) __attribute__((returns_nonnull));
pthread_t standin_spawn(void *(*run)(void *), void *argument);

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-sizeof-expression)
#define STANDIN_LIST(type) \
    struct {               \
        type *items;       \
        size_t count;      \
    }
#define STANDIN_PUSH(list, ...)                                                     \
    ((list).items = standin_grow((list).items, (list).count, sizeof *(list).items), \
     (list).items[(list).count++] = (__VA_ARGS__))
#define STANDIN_EACH(item, list)                         \
    for (__typeof__(&*(list).items) item = (list).items; \
         item && item < (list).items + (list).count; item++)
// NOLINTEND(bugprone-macro-parentheses, bugprone-sizeof-expression)

/* Records a broken rule and prints it. `standin_refuse` also evaluates to `result`. */
void standin_violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define standin_refuse(result, ...) (standin_violation(__VA_ARGS__), (result))
void standin_count(const char *name, long change);
/* Counts a call. Returns the error that a test has planted for it, or 0. */
int standin_enter(const char *name);

/* Handles are never reused, so a stale or made-up one is always told from a live one. */
typedef enum {
    STANDIN_STREAM = 1,
    STANDIN_EVENT,
    STANDIN_GRAPH,
    STANDIN_GRAPH_EXEC,
    STANDIN_MODULE,
    STANDIN_FUNCTION,
    STANDIN_COMM,
} standin_kind;
void *standin_handle_new(standin_kind kind, void *object);
void *standin_handle_find(standin_kind kind, const void *handle);
void standin_handle_drop(const void *handle);

/* The device of the calling thread's context, or -1. */
int standin_current_device(void);

/* Device memory that a piece of work touches. */
typedef struct {
    const char *user; /* for messages */
    struct standin_block *block;
    size_t offset, size;
    bool write;
    char *bytes; /* the host memory behind it */
} standin_range;

/* Checks that the range lies in one live allocation, on `device` unless that is -1. */
bool standin_range_find(const char *user, const void *pointer, size_t size, bool write, int device,
                        standin_range *range);
/* Frees at once, as cuMemUnmap does. Called without the lock. */
CUresult standin_unmap(CUdeviceptr pointer);
/* Page-locked host memory, which kernels can reach. Races on it are not seen. */
bool standin_is_pinned(const void *pointer, size_t size);
/* Keeps the memory behind a range, even past a free. Empty ranges are allowed. */
void standin_range_hold(const standin_range *range);
void standin_range_release(const standin_range *range);

/* Runs the work that names it one piece after another, whatever the streams. */
typedef struct {
    struct standin_task *tail;
} standin_order;
/* Waits for the work in `order`, which must get no more. */
void standin_order_close(standin_order *order);

/* A kernel or a copy. It runs once, or at each launch of the graph that captured it. */
typedef struct standin_work {
    void (*run)(struct standin_work *);    /* on a worker thread, without the lock; may be NULL */
    void (*finish)(struct standin_work *); /* before it is freed; may be NULL */
    STANDIN_LIST(standin_range) ranges;    /* held; released with the work */
    STANDIN_LIST(standin_order *) orders;
    bool captured;
    int references;
} standin_work;

/* Checks that `*handle` belongs to the current context, and replaces 0, 1 and 2 by a handle that
 * means the same on any thread. */
CUresult standin_stream_resolve(const char *call, CUstream *handle);
bool standin_stream_capturing(CUstream resolved);
/* Queues `work`, from standin_alloc, on all of `resolved` at once. Takes it even on failure. */
CUresult standin_submit(const char *call, const CUstream *resolved, size_t count,
                        standin_work *work);

#pragma GCC visibility pop

#endif
