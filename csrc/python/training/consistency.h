/* The consistency check: members exchange digests to confirm that they were given the same tensors
 * and settings. */
#ifndef OST_PYTHON_TRAINING_CONSISTENCY_H
#define OST_PYTHON_TRAINING_CONSISTENCY_H

#include "python/group/group.h"

#include "base/hash.h"

/* Two lists with equal `unordered` and different `ordered` hold the same items in another order. */
typedef struct {
    uint64_t ordered, unordered;
} ost_list_hash;

static inline void ost_list_hash_add(ost_list_hash *list, uint64_t item)
{
    list->ordered = ost_hash_add(list->ordered, item);
    list->unordered += ost_hash_mix(item);
}

typedef struct {
    uint64_t layout; /* of all that must be equal */
    /* These lists may differ between members, but must not be the same items in another order. */
    ost_list_hash names, weights;
    uint64_t explains; /* whether the member's next call after a mismatch is to find its cause */
} ost_py_digest;

typedef struct {
    const char *subject; /* what `layout` covers, for the message */
    ost_py_digest own;
    bool needs_equal_weights;
    PyObject *all;    /* every member's digest; NULL until the check is posted */
    PyObject *task;   /* the Task that fills them */
    PyObject *detail; /* a str that tells what differs in the layout; NULL or empty if unknown */
    bool is_verified;
} ost_py_consistency;

/* Starts the exchange of digests, unless it has been started. */
int ost_py_consistency_post(ost_py_consistency *self, ost_py_group *group);
/* Starts the exchange if need be, and waits for it. If the digests differ, every call raises
 * MismatchError, with `caller` in its message. */
int ost_py_consistency_verify(ost_py_consistency *self, ost_py_group *group, const char *caller);
/* Whether the digests have come and were found to differ. */
static inline bool ost_py_consistency_has_failed(const ost_py_consistency *self)
{
    return self->all && !self->task && !self->is_verified;
}
/* Only for a check that has passed. */
bool ost_py_consistency_has_equal_weights(const ost_py_consistency *self);
/* Only for a check that has failed: whether every member set `explains`. */
bool ost_py_consistency_can_explain(const ost_py_consistency *self);
/* Forgets the exchange, so that `own` is sent again. */
void ost_py_consistency_clear(ost_py_consistency *self);

#endif
