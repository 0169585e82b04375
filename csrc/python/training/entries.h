/* The gradients or the parameters of a model: described once, and borrowed anew in each step. */
#ifndef OST_PYTHON_TRAINING_ENTRIES_H
#define OST_PYTHON_TRAINING_ENTRIES_H

#include "python/tensor/view.h"
#include "training/tensor_meta.h"

/* As orthostrat._interop.gradients numbers them. */
typedef enum {
    OST_ENTRY_TENSOR,
    OST_ENTRY_PARAMETER, /* it stands for its gradient */
    OST_ENTRY_FROZEN,    /* a parameter that gets no gradient; it counts as empty */
    OST_ENTRY_NONE,
} ost_py_entry_kind;

/* What an entry's Source can be asked. */
typedef enum {
    OST_SOURCE_IS_FROZEN,
    OST_SOURCE_IS_SHARED,
    OST_SOURCE_IS_MISSING, /* only of a parameter */
    OST_SOURCE_IS_PENDING,
    OST_SOURCE_IS_UNTOUCHED,
} ost_py_question;

typedef struct {
    ost_py_entry_kind kind;
    bool is_held;
    bool is_missing; /* the parameter had no gradient when it was last borrowed */
    char *data;      /* while it is borrowed; NULL if it is empty or stands for zeros */
    ost_py_hold hold;
} ost_py_entry;

typedef struct {
    const char *name;  /* of the argument */
    PyObject *sources; /* a tuple, with a Source of orthostrat._interop.gradients for each entry */
    size_t count;
    int32_t device; /* OST_ANY_DEVICE if all are empty */
    ost_tensor_meta *metas;
    ost_py_entry *items;
    bool count_as_missing; /* all of them, whatever gradients the parameters have */
} ost_py_entries;

/* Both refuse tensors that are strided, on several devices, or share memory. Free `self` even after
 * a failure. `params` are the parameters that the gradients belong to, or NULL. */
int ost_py_entries_of_gradients(ost_py_entries *self, PyObject *grads,
                                const ost_py_entries *params);
int ost_py_entries_of_parameters(ost_py_entries *self, PyObject *params);
void ost_py_entries_free(ost_py_entries *self);

/* Describes a frozen entry again, whose parameter has been unfrozen. */
int ost_py_entries_unfreeze(ost_py_entries *self, size_t index);

/* 1 for yes, 0 for no. */
int ost_py_entries_ask(const ost_py_entries *self, size_t index, ost_py_question question);
/* A str such as "grads[3]", followed by the parameter's name if it has one. */
PyObject *ost_py_entries_label(const ost_py_entries *self, size_t index);

/* Sets an entry's `data`, and refuses a tensor whose shape or type has changed. An output must be
 * writable. If its gradient is missing, new zeros stand in until ost_py_entries_commit_zeros. */
int ost_py_entries_borrow(ost_py_entries *self, size_t index, bool as_output);
/* Those zeros hold the result by then. This makes them the parameter's gradient, or drops them. */
int ost_py_entries_commit_zeros(ost_py_entries *self, size_t index, bool is_used);
/* Refuses borrowed entries that share memory, which would be summed twice. */
int ost_py_entries_refuse_aliasing(const ost_py_entries *self, const char *advice);
/* The tensor that is borrowed. */
static inline PyObject *ost_py_entries_tensor(const ost_py_entries *self, size_t index)
{
    return self->items[index].hold.object;
}
void ost_py_entries_release(ost_py_entries *self, size_t index);
void ost_py_entries_release_all(ost_py_entries *self);

/* Sets `*stream` to the current one of an entry's framework. 0 if it names none, else 1. */
int ost_py_entries_stream(const ost_py_entries *self, size_t index, void **stream);

/* Extends `hash` by the shapes, the types and the memory layouts. */
uint64_t ost_py_entries_hash(const ost_py_entries *self, uint64_t hash);

#endif
