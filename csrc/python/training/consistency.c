/* Exchanges the members' digests, and names the members that differ. */
#include "python/training/consistency.h"

#include "comm/failure.h"
#include "op/blame.h"
#include "python/collectives/entry.h"
#include "python/collectives/task.h"
#include "python/errors.h"

typedef enum { LAYOUT, ORDER_OF_NAMES, ORDER_OF_WEIGHTS, WEIGHTS } aspect;

typedef struct {
    const ost_py_consistency *consistency;
    const ost_ranks *members;
    aspect compared;
} comparison;

/* The digest is sent as an object, because objects can reach every group that gradients can. */
int ost_py_consistency_post(ost_py_consistency *self, ost_py_group *group)
{
    if (self->all)
        return 0;
    const Py_ssize_t size = sizeof self->own;
    PyObject *own = PyBytes_FromStringAndSize((const char *)&self->own, size);
    PyObject *all =
        own ? PyByteArray_FromStringAndSize(NULL, size * group->comm->members.size) : NULL;
    /* A joined group passes objects through the device, which only a blocking call can do. */
    const bool blocks = ost_py_group_is_joined(group);
    const ost_py_call call = {.method = OST_ALL_GATHER_OBJECT,
                              .tensor = own,
                              .out = all,
                              .sync_op = blocks ? Py_True : Py_False};
    PyObject *task = all ? ost_py_run((PyObject *)group, &call) : NULL;
    if (task) {
        self->all = Py_NewRef(all);
        self->task = blocks ? NULL : Py_NewRef(task);
    }
    Py_XDECREF(task);
    Py_XDECREF(own);
    Py_XDECREF(all);
    return self->all ? 0 : -1;
}

static ost_py_digest digest_of(const ost_py_consistency *self, size_t member)
{
    ost_py_digest digest;
    memcpy(&digest, PyByteArray_AS_STRING(self->all) + member * sizeof digest, sizeof digest);
    return digest;
}

/* A list with different items says nothing about the order, so it counts as the first member's
 * order. */
static uint64_t order_of(ost_list_hash list, ost_list_hash first)
{
    return list.unordered == first.unordered ? list.ordered : first.ordered;
}

static ost_vote read_vote(const void *context, int32_t member)
{
    const comparison *self = context;
    const ost_py_digest own = digest_of(self->consistency, (size_t)member);
    const ost_py_digest first = digest_of(self->consistency, 0);
    const uint64_t values[] = {[LAYOUT] = own.layout,
                               [ORDER_OF_NAMES] = order_of(own.names, first.names),
                               [ORDER_OF_WEIGHTS] = order_of(own.weights, first.weights),
                               [WEIGHTS] = own.weights.ordered};
    return (ost_vote){ost_ranks_at(self->members, member), values[self->compared]};
}

static ost_status compare(const comparison *self, ost_error *error)
{
    ost_error_set(error, OST_ERR_MISMATCH, "on ");
    const int32_t usual = ost_blame_minority(self->members->size, read_vote, self, error);
    if (error->culprit_count == 0)
        return OST_OK;
    ost_error_append_culprits(error);
    PyObject *detail = self->consistency->detail;
    if (self->compared == LAYOUT && detail && PyUnicode_GET_LENGTH(detail) > 0) {
        ost_error_append(
            error, " the tensors differ: %s; build and convert the model alike on every member",
            PyUnicode_AsUTF8(detail));
        return OST_ERR_MISMATCH;
    }
    ost_error_append(error, " %s ",
                     self->compared == LAYOUT    ? self->consistency->subject
                     : self->compared == WEIGHTS ? "the weights"
                                                 : "the positions of the parameters in the list");
    if (usual < 0)
        ost_error_append(error, "are not all the same");
    else
        ost_error_append(error, "are not those of rank %d", ost_ranks_at(self->members, usual));
    if (self->compared == WEIGHTS)
        ost_error_append(error, "; give every member the same weights. The first member's are "
                                "copied only when this object is made, and not if "
                                "parameter_broadcast is set to False");
    else if (self->compared != LAYOUT)
        ost_error_append(error, "; list them in the same order, which a set does not keep");
    return OST_ERR_MISMATCH;
}

int ost_py_consistency_verify(ost_py_consistency *self, ost_py_group *group, const char *caller)
{
    if (self->is_verified)
        return 0;
    if (ost_py_consistency_post(self, group) < 0 || ost_py_task_await(&self->task) < 0)
        return -1;
    const aspect last = self->needs_equal_weights ? WEIGHTS : ORDER_OF_WEIGHTS;
    ost_error error;
    for (comparison each = {self, &group->comm->members, LAYOUT}; each.compared <= last;
         each.compared++) {
        if (compare(&each, &error) != OST_OK) {
            ost_error_prefix_group(group->comm, group->label, caller, &error);
            return ost_py_check(error.status, &error);
        }
    }
    self->is_verified = true;
    return 0;
}

bool ost_py_consistency_has_equal_weights(const ost_py_consistency *self)
{
    const size_t members = (size_t)PyByteArray_GET_SIZE(self->all) / sizeof self->own;
    for (size_t member = 0; member < members; member++)
        if (digest_of(self, member).weights.ordered != self->own.weights.ordered)
            return false;
    return true;
}

bool ost_py_consistency_can_explain(const ost_py_consistency *self)
{
    const size_t members = (size_t)PyByteArray_GET_SIZE(self->all) / sizeof self->own;
    for (size_t member = 0; member < members; member++)
        if (!digest_of(self, member).explains)
            return false;
    return true;
}

void ost_py_consistency_clear(ost_py_consistency *self)
{
    Py_CLEAR(self->detail);
    Py_CLEAR(self->all);
    Py_CLEAR(self->task);
    self->is_verified = false;
}
