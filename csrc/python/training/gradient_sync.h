/* GradientSync's state. gradient_sync.c makes it, gradient_buckets.c lays out its buckets, and
 * gradient_steps.c runs it. */
#ifndef OST_PYTHON_TRAINING_GRADIENT_SYNC_H
#define OST_PYTHON_TRAINING_GRADIENT_SYNC_H

#include "python/tensor/copy.h"
#include "python/training/reducer.h"
#include "python/training/replicas.h"

typedef struct {
    size_t bucket;
    bool is_packed;   /* or else it is reduced in place */
    size_t offset;    /* in its bucket's buffer */
    bool is_new;      /* it needs a bucket: at first, and once its parameter is unfrozen */
    bool was_cleared; /* set to None after its bucket started */
    bool is_ready, has_stream;
    void *stream; /* the current one when it became ready */
    PyObject *task;
} ost_py_gradient;

typedef struct {
    size_t *indices, count;
    ost_py_buffer *buffer; /* NULL if it packs nothing */
    size_t unready;
    PyObject *task;
} ost_py_bucket;

#define FOR_EACH_GRADIENT(index, bucket)                                                           \
    for (const size_t *(index) = (bucket)->indices; (index) < (bucket)->indices + (bucket)->count; \
         (index)++)

typedef struct {
    PyObject_HEAD
    ost_py_reducer base;
    PyObject *fusion; /* the context's lists and cap */
    bool is_fused;
    ost_py_gradient *gradients;
    ost_py_bucket *buckets;          /* in the order in which they start */
    size_t bucket_count, registered; /* the latter have had their turn to be registered */
    ost_conversion *conversions;     /* scratch space, one for each gradient */
    PyObject *statistics;            /* a list of the parameters that the forward pass updates */
    ost_py_replicas replicas;
    PyObject *unreduced; /* during accumulation, the guard that refuses an optimizer's step */

    /* How many buckets have started in this step, and how many of those have finished. */
    size_t started, finished;
    bool may_be_empty;      /* the step was forced right after a reduction */
    bool has_refused_twice; /* ready() was called twice for a gradient in this step */
    PyObject *modified;     /* the label of a gradient that changed after its bucket started */
} ost_py_gradient_sync;

/* gradient_buckets.c */

int ost_py_gradient_sync_read_fusion(ost_py_gradient_sync *self, PyObject *group);
/* Puts the new gradients in buckets that start after all others. A failure adds none. */
int ost_py_gradient_sync_add_buckets(ost_py_gradient_sync *self);
/* Adds buckets for the parameters that have been unfrozen. Members must call it at the same
 * point. */
int ost_py_gradient_sync_follow_unfrozen(ost_py_gradient_sync *self);
/* Registers the buffers of the buckets that are new. Members must call it at the same point. */
int ost_py_gradient_sync_register_buckets(ost_py_gradient_sync *self);
void ost_py_bucket_free(ost_py_bucket *bucket);

/* gradient_steps.c */

void ost_py_gradient_sync_begin_step(ost_py_gradient_sync *self);
PyObject *ost_py_gradient_sync_ready(PyObject *object, PyObject *given);
PyObject *ost_py_gradient_sync_finish(PyObject *object, PyObject *const *args, Py_ssize_t nargs,
                                      PyObject *kwnames);

#endif
