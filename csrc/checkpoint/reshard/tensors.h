/* Carries out a plan's copies on this rank's tensors. Sending is the caller's job. */
#ifndef OST_CHECKPOINT_RESHARD_TENSORS_H
#define OST_CHECKPOINT_RESHARD_TENSORS_H

#include "checkpoint/reshard/copy.h"
#include "checkpoint/reshard/plan.h"

/* The elements [first, last) of a box, which are not none. If they are not all of it, they are
 * evenly spaced. */
typedef struct {
    char *data; /* where the box's first element is, or would be */
    ost_dtype dtype;
    int32_t device, ndim;
    int64_t *dims, *steps; /* the steps are in bytes */
    int64_t first, last;
    void *stream;
} ost_local_tensor;

/* The tensors are numbered as the plan's families say. */
typedef struct {
    const ost_reshard_plan *plan;
    size_t counts[OST_SIDES];
    ost_local_tensor *tensors[OST_SIDES];
    ost_copy_buffers buffers;
} ost_reshard_tensors;

/* A target, and another tensor of either side. */
typedef struct {
    bool is_found;
    size_t target, other;
    ost_side other_side;
} ost_overlap;

/* Looks for a target that a run would write, and that may share memory with another tensor. A
 * target may hold its own source, or lie in it, if each common element is then in its place. */
OST_CHECKED ost_status ost_reshard_find_overlap(const ost_reshard_tensors *tensors,
                                                ost_overlap *overlap, ost_error *error);

/* Memory for one round's slices, which follow each other in the order of their flows. */
typedef struct {
    char *data;
    int32_t device;
    void *stream;
} ost_round_buffer;

/* Packs what that round sends, unpacks what it has received, or copies that slice of what is kept.
 * `buffer` is unused for the last. Copies on a device may be only queued, as copy.h says. */
OST_CHECKED ost_status ost_reshard_copy_round(const ost_reshard_tensors *tensors,
                                              ost_direction direction, size_t round, size_t rounds,
                                              ost_round_buffer buffer, ost_error *error);

#endif
