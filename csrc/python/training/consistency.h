/* Members confirm that they were given the same, by exchanging digests. */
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
    /* These may differ, but not in their order alone. */
    ost_list_hash names, weights;
    uint64_t explains; /* whether the member's next call after a mismatch is to find its cause */
} ost_py_digest;

typedef struct {
    const char *tag; /* what `layout` covers, for the message */
    ost_py_digest own;
    bool needs_equal_weights;
    PyObject *all;    /* every member's digest, once asked for */
    PyObject *asking; /* the Task that fills them */
    PyObject *detail; /* a str that tells what differs in the layout; NULL or empty if unknown */
    bool is_reached;
} ost_py_agreement;

/* Sends `own`, unless it has been sent. */
int ost_py_agreement_ask(ost_py_agreement *self, ost_py_group *group);
/* Also waits, and raises MismatchError, with `caller` in it, each time that the digests differ. */
int ost_py_agreement_reach(ost_py_agreement *self, ost_py_group *group, const char *caller);
/* Whether the digests have come and were found to differ. */
static inline bool ost_py_agreement_has_failed(const ost_py_agreement *self)
{
    return self->all && !self->asking && !self->is_reached;
}
/* For one that is reached. */
bool ost_py_agreement_has_equal_weights(const ost_py_agreement *self);
/* For one that has failed: whether every member `explains`. */
bool ost_py_agreement_can_explain(const ost_py_agreement *self);
/* Forgets the exchange, so that `own` is sent again. */
void ost_py_agreement_clear(ost_py_agreement *self);

#endif
