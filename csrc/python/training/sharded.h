/* ShardedParameters' state. sharded.c makes it, sharded_steps.c runs it, and sharded_master_sync.c
 * follows the weights. */
#ifndef OST_PYTHON_TRAINING_SHARDED_H
#define OST_PYTHON_TRAINING_SHARDED_H

#include "python/tensor/buffer.h"
#include "python/tensor/copy.h"
#include "python/training/reducer.h"
#include "training/flat.h"

typedef struct {
    PyObject_HEAD
    ost_py_reducer base;
    ost_py_entries params;
    ost_flat flat;
    bool saves_integrated;

    PyObject *shard_group;
    PyObject *replica_group; /* the ranks with the same shard; NULL if there is no other */
    int32_t shards, own;

    ost_py_buffer *param_shard, *grad_shard;
    ost_py_buffer *known; /* see sharded_master_sync.c */
    bool in_a_step;       /* between reducing and gathering */
    /* Data passes in rounds, each with `round` elements of every shard, so that the whole flat
     * buffer is never needed. */
    ost_py_buffer *staging;
    bool is_registered; /* it has had its turn to be */
    size_t round;
    ost_type reduced_as, gathered_as;
    ost_flat_piece *segments;    /* scratch space for one window */
    ost_conversion *conversions; /* scratch space for one round */
} ost_py_sharded;

/* What this rank's shard holds of a parameter. */
static inline ost_flat_piece ost_py_sharded_segment(const ost_py_sharded *self, size_t index)
{
    const size_t length = self->flat.shard;
    return ost_flat_segment(&self->flat, index, (size_t)self->own * length, length);
}

/* sharded_steps.c */

/* Fills the two shards for the first time. */
int ost_py_sharded_start(ost_py_sharded *self);
/* Brings one parameter's piece of param_shard up to date, unless another call is under way. */
int ost_py_sharded_update_piece(ost_py_sharded *self, size_t index);
PyObject *ost_py_sharded_reduce(PyObject *object, PyObject *const *args, Py_ssize_t nargs,
                                PyObject *kwnames);
PyObject *ost_py_sharded_reduce_now(PyObject *self, PyObject *none);
PyObject *ost_py_sharded_gather(PyObject *self, PyObject *none);
PyObject *ost_py_sharded_gather_update(PyObject *self, PyObject *none);
PyObject *ost_py_sharded_refresh(PyObject *self, PyObject *none);
PyObject *ost_py_sharded_prefer_weights(PyObject *self, PyObject *none);

/* sharded_master_sync.c. The last two need the parameters borrowed, and the buffers on their
 * stream. */

/* Needed once, after ost_py_prepare_conversions. */
int ost_py_sharded_prepare_merges(const ost_py_sharded *self);
/* Sets `known` from param_shard, so that any weight that differs from the shard counts as
 * changed. */
int ost_py_sharded_mark_synced(ost_py_sharded *self);
/* Copies a parameter's changed weights into param_shard. Outside a step, a piece of the shard that
 * has itself changed was loaded, and is kept. On CUDA, finding that out waits for the device. */
int ost_py_sharded_take_changes(ost_py_sharded *self, size_t index, bool in_a_step);

#endif
