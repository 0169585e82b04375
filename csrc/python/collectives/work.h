/* Work: one call's validated request, with the tensors and objects that it keeps alive. */
#ifndef OST_PYTHON_COLLECTIVES_WORK_H
#define OST_PYTHON_COLLECTIVES_WORK_H

#include "python/group/group.h"

#include "comm/request.h"
#include "python/backends/backends.h"
#include "python/tensor/view.h"

/* A method's arguments by role, each NULL if it was not given. Without `out`, a call that receives
 * does so into `tensor`. */
typedef struct {
    ost_kind method;
    PyObject *tensor, *out;
    PyObject *op;
    PyObject *root; /* or peer */
    bool from_any;  /* for a receive: its peer is whichever member sends first */
    PyObject *counts, *out_counts;
    PyObject *num, *id;
    PyObject *sync_op, *stream;
} ost_py_call;

typedef struct ost_py_work {
    ost_request request; /* first, so that a request leads back to its work */
    Py_ssize_t references;
    ost_py_group *group;
    bool on_named_stream; /* the caller chose the stream, not the framework */
    size_t held;
    const ost_dl_exchange *exchange; /* tells the stream once `wait` has let the tensors go */
    ost_dl_managed *scratch;         /* the request's, if it is from the tensors' framework */
    ost_tensor *tensors;
    ost_py_hold *holds;
    void *extra;                        /* one block for whatever a list or counts need */
    ost_py_staging *staging;            /* not NULL if a CPU call is staged through the device */
    struct ost_py_work *older, **place; /* see in_flight.h; `place` is NULL unless it is listed */
    ost_tensor two_tensors[2];
    ost_py_hold two_holds[2];
} ost_py_work;

/* Whether waiting for the work blocks the thread, as opposed to ordering a stream after it. */
static inline bool ost_py_work_blocks_host(const ost_py_work *work)
{
    return work->request.op.device == OST_CPU || work->staging;
}

/* Borrows and validates, but posts nothing. Returns one reference. */
ost_py_work *ost_py_work_new(ost_py_group *group, const ost_py_call *call);

/* The site of the calling Python code, whose lines this adds to the job's record. */
ost_site ost_py_find_site(const ost_request *request);

/* Sets the site of work that has none yet. */
static inline void ost_py_work_set_sites(ost_py_work *const *works, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!works[i]->request.site)
            works[i]->request.site = ost_py_find_site(&works[i]->request);
}

/* After the last reference, work that is still running lives on until ost_py_work_reclaim. */
void ost_py_work_release(ost_py_work *work);

static inline void ost_py_work_release_all(ost_py_work *const *works, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ost_py_work_release(works[i]);
}

/* Frees dropped work that has since finished. */
void ost_py_work_reclaim(void);

/* Releases the tensors. No backend may be able to touch them any more. */
void ost_py_work_drop_tensors(ost_py_work *work);

/* Whether the tensors can be released as soon as the call is part of the stream that it was made
 * on. A framework reuses freed device memory only in the order of its current stream, and holding
 * the tensors would raise the peak of memory. */
static inline bool ost_py_work_follows_allocator(const ost_py_work *work)
{
    for (size_t i = 0; i < work->held; i++)
        if (!work->holds[i].exchange)
            return false;
    return !work->on_named_stream;
}

/* The stream that the tensors' framework is on now, or the default stream if it names none. */
int ost_py_work_current_stream(const ost_py_work *work, void **stream);

#endif
