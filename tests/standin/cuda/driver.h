/* The inside of the stand-in driver.
 *
 * Queued work forms a graph of tasks, which a pool of threads runs; a stream is just its latest
 * task. Each task has a vector clock, so two uses of the same memory that nothing orders are found
 * when the second is queued, however the threads happen to run. */
#ifndef STANDIN_DRIVER_H
#define STANDIN_DRIVER_H

#include "../standin.h"

/* Opens an entry point: locks, counts, and checks for cuInit. */
#define DRIVER_CALL \
    STANDIN_LOCKED; \
    STANDIN_TRY(driver_enter(__func__))

/* device.c */
enum { CAPABILITY = 90 };
CUresult driver_enter(const char *call);
/* Requires a live current context, that of `device` unless it is -1. */
CUresult context_require(const char *call, int device);

/* scheduler.c. Streams that share a lane can hide a race, but never invent one. */
enum { LANES = 64 };

typedef struct {
    uint64_t seen[LANES]; /* the latest task of each lane that is known to come first */
} vector_clock;

typedef struct standin_task {
    int references, pending;
    bool done, watched;
    standin_work *work;
    STANDIN_LIST(struct standin_task *) successors;
    struct standin_task *next;
    vector_clock clock;
} task;

typedef STANDIN_LIST(task *) task_list;

/* What the host has seen complete. */
extern vector_clock host_clock;

/* Starts `work`, which may be NULL, after `after`, which it frees. Returns a new reference. */
task *task_start(standin_work *work, int lane, task_list after);
/* Makes `*slot` a reference to `value`, which may be NULL, and drops the one it held. */
void task_assign(task **slot, task *value);
/* Both take NULL as a finished task. */
bool task_poll(task *awaited);
void task_wait(task *awaited);
void work_release(standin_work *work);

/* memory.c */
void memory_record_uses(const standin_work *work, const vector_clock *clock, int lane,
                        uint64_t time);
bool memory_is_device(const void *pointer);
/* Where the last allocation at or below `address` begins, or 0. The address may lie beyond it. */
uintptr_t memory_allocation_of(uintptr_t address);

/* stream.c */
typedef struct stream {
    CUstream handle;
    int device, lane;
    bool blocking, legacy;
    task *tail;
    struct capture *capture;
    size_t node;          /* the latest captured node */
    CUgraphNode reported; /* what cuStreamGetCaptureInfo points to */
    struct stream *next;
} stream;

/* Finds a stream of the current context. */
CUresult stream_find(const char *call, CUstream handle, stream **found);
/* The tasks that new work on `queue` must follow. */
CUresult stream_predecessors(const char *call, stream *queue, task_list *after);
/* Queues `work`, behind `extra` too; either may be NULL. Takes `work` even on failure. */
CUresult stream_submit(const char *call, stream *queue, standin_work *work, task *extra);
CUresult stream_wait(const char *call, stream *queue);
/* Waits for all streams of the current context. */
void streams_wait(void);

/* host_kernel.c */
bool host_image_is(const char *image);
CUresult host_image_load(const char *image, void **library);
/* NULL if there is none. */
const void *host_kernel_find(void *library, const char *name);
/* `name` must last. */
CUresult host_kernel_launch(const char *name, const void *found, unsigned blocks, unsigned threads,
                            const void *parameter, stream *queue);

/* capture.c */
typedef struct {
    standin_work *work;
    int lane;
    STANDIN_LIST(size_t) after; /* earlier nodes */
    bool is_set_aside;          /* a stream has dropped it, so it need not be joined */
} graph_node;

typedef struct {
    STANDIN_LIST(graph_node) nodes;
    int device;
    task *last_launch;
} graph;

typedef struct capture {
    uint64_t id;
    graph *recorded;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool invalid;
    STANDIN_LIST(stream *) members; /* the first began it */
    struct capture *next;
} capture;

capture *capture_find(uint64_t id);
/* Reports `call` as a violation and invalidates `broken`, which may be NULL. */
CUresult capture_break(capture *broken, CUresult result, const char *call, const char *reason);
/* Refuses a call that the capture modes in force forbid. */
CUresult capture_forbid_unsafe(const char *call);
CUresult capture_add(const char *call, stream *const *queues, size_t count, standin_work *work);
/* Makes `queue` follow `node` of `source`, joining that capture if need be. */
CUresult capture_follow(const char *call, stream *queue, capture *source, size_t node);

/* graph.c */
void graph_free(graph *dead);

#endif
