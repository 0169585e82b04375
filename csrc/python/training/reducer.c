/* The settings, channel and consistency checks that both training classes use. */
#include "python/training/reducer.h"

#include "device/device.h"
#include "python/collectives/work.h"
#include "python/errors.h"
#include "python/tensor/redop.h"
#include "python/training/replicas.h"

/* How many channels have been made of each group of `counted_job`, by the group's id. Members make
 * their objects in one order, so they agree on each one's number. */
static PyObject *channel_counts;
static ost_job *counted_job;

static int count_channels(const ost_comm *comm, long added, long *before)
{
    if (counted_job != comm->job) {
        Py_XSETREF(channel_counts, PyDict_New());
        if (!channel_counts)
            return -1;
        ost_job_retain(comm->job);
        if (counted_job)
            ost_job_release(counted_job);
        counted_job = comm->job;
    }
    PyObject *key = PyLong_FromUnsignedLongLong(comm->id);
    PyObject *known = key ? PyDict_GetItem(channel_counts, key) : NULL;
    *before = known ? PyLong_AsLong(known) : 0;
    PyObject *after = key ? PyLong_FromLong(*before + added) : NULL;
    const int result = after ? PyDict_SetItem(channel_counts, key, after) : -1;
    Py_XDECREF(key);
    Py_XDECREF(after);
    return result;
}

/* A group with the timeout, the NCCL settings and the name of `parent`. */
static ost_py_group *derive(const ost_py_reducer *self, const ost_py_group *parent,
                            const ost_ranks *members, long number)
{
    const ost_comm *comm = parent->comm;
    char channel[64];
    const int length = snprintf(channel, sizeof channel, "%s/%llx/%ld", self->name,
                                (unsigned long long)comm->id, number);
    ost_py_group *group = ost_py_group_in(comm->job, members, channel, (size_t)length);
    if (!group)
        return NULL;
    group->timeout = parent->timeout;
    group->strategy = parent->strategy;
    group->name = Py_XNewRef(parent->name);
    if (parent == self->group)
        memcpy(group->label, parent->label, sizeof group->label);
    else
        ost_text_append(group->label, sizeof group->label, "%.50s%s(%s)", parent->label,
                        *parent->label ? " " : "", self->name);
    if (comm->has_options)
        ost_comm_configure(group->comm, comm->options);
    ost_py_group_set_context(group, self->context);
    return group;
}

bool ost_py_reducer_shares_channel(const ost_py_reducer *self)
{
    return ost_py_group_is_joined(self->group);
}

bool ost_py_reducer_has_peers(const ost_py_reducer *self)
{
    const ost_comm *comm = self->group->comm;
    return comm->members.size > 1 && (comm->job->peers || ost_py_group_is_joined(self->group));
}

void ost_py_reducer_add_digest(ost_py_reducer *self, uint64_t more)
{
    ost_py_consistency_clear(&self->consistency);
    self->consistency.own.layout = ost_hash_add(self->consistency.own.layout, more);
}

static int make_channel(ost_py_reducer *self, PyObject *given)
{
    if (!ost_py_is_group(given)) {
        PyErr_Format(PyExc_TypeError, "group must be a Group, such as strategy.group('dp'), not %s",
                     Py_TYPE(given)->tp_name);
        return -1;
    }
    ost_py_group *parent = (ost_py_group *)given;
    long number;
    if (!ost_py_group_comm(parent, OST_ALL_REDUCE) || count_channels(parent->comm, 0, &number) < 0)
        return -1;
    /* A joined group has only one communicator. */
    self->group = ost_py_group_is_joined(parent)
                      ? (ost_py_group *)Py_NewRef(parent)
                      : derive(self, parent, &parent->comm->members, number);
    return self->group ? 0 : -1;
}

PyObject *ost_py_reducer_subgroup(const ost_py_reducer *self, int32_t first, int32_t stride,
                                  int32_t count)
{
    const ost_ranks *all = &self->group->comm->members;
    if (count == all->size)
        return Py_NewRef(self->group);
    if (ost_py_group_is_joined(self->group))
        return PyErr_Format(ost_py_BackendError,
                            "a joined group has no subgroups, so it can only be sharded whole");
    int32_t *list = malloc((size_t)count * sizeof *list);
    if (!list)
        return PyErr_NoMemory();
    for (int32_t i = 0; i < count; i++)
        list[i] = ost_ranks_at(all, first + i * stride);
    ost_ranks members = ost_ranks_adopt(list, count);
    ost_py_group *group = derive(self, self->group, &members, 0);
    ost_ranks_free(&members);
    return (PyObject *)group;
}

int ost_py_reducer_close_group(ost_py_group *group)
{
    if (group && !ost_py_group_is_joined(group) && ost_py_group_close(group) < 0)
        return -1;
    /* Collectives that were still queued when their calls returned hold our buffers. */
    ost_py_work_reclaim();
    return 0;
}

static int choose_context(ost_py_reducer *self, PyObject *given)
{
    PyObject *context = ost_py_given(given) ? given : (PyObject *)ost_py_process_context;
    if (!Py_IS_TYPE(context, Py_TYPE(ost_py_process_context))) {
        PyErr_Format(PyExc_TypeError, "context must be a ParallelContext or None, not %s",
                     Py_TYPE(context)->tp_name);
        return -1;
    }
    self->context = (ost_py_context *)Py_NewRef(context);
    return 0;
}

static int choose_op(ost_py_reducer *self, PyObject *given)
{
    const bool mean = ost_py_reducer_setting(self, OST_SETTING_GRADIENTS_MEAN);
    const bool is_set = ost_py_reducer_is_set(self, OST_SETTING_GRADIENTS_MEAN);
    ost_redop redop = mean ? OST_AVG : OST_SUM;
    if (ost_py_given(given) && ost_py_read_redop(given, &redop) < 0)
        return -1;
    if (!ost_py_given(given) && !is_set) {
        PyErr_Format(PyExc_ValueError,
                     "%s does not guess between sum and mean; give op='avg' or op='sum', or set "
                     "gradients_mean in the context",
                     self->name);
        return -1;
    }
    if (redop != OST_SUM && redop != OST_AVG) {
        PyErr_Format(PyExc_ValueError, "op must be 'sum' or 'avg', not %R", given);
        return -1;
    }
    ost_py_reducer_add_digest(self, redop);
    return (self->op = PyUnicode_InternFromString(ost_redop_name(redop))) ? 0 : -1;
}

static int read_settings(ost_py_reducer *self, PyObject *loss_repeats)
{
    int64_t repeats = 1;
    if (loss_repeats && ost_py_integer(loss_repeats, "loss_repeats", &repeats) < 0)
        return -1;
    const int32_t size = self->group->comm->members.size;
    if (repeats < 1 || size % repeats) {
        PyErr_Format(PyExc_ValueError, "loss_repeats is %S, but must divide the group's %d members",
                     loss_repeats, size);
        return -1;
    }
    self->divisor =
        ost_py_reducer_setting(self, OST_SETTING_LOSS_REPEATED_MEAN) ? (int32_t)repeats : 1;
    self->in_float32 = ost_py_reducer_setting(self, OST_SETTING_GRADIENT_FP32_SYNC);
    self->accumulation = ost_py_reducer_setting(self, OST_SETTING_GRAD_ACCUMULATION_STEP);
    const int64_t numbers[] = {self->divisor, self->in_float32, self->accumulation};
    ost_py_reducer_add_digest(self, ost_hash_bytes((const char *)numbers, sizeof numbers));
    return 0;
}

static int hash_names(ost_py_reducer *self)
{
    for (size_t i = 0; i < self->grads.count; i++) {
        PyObject *name =
            PyObject_GetAttrString(PyTuple_GET_ITEM(self->grads.sources, (Py_ssize_t)i), "name");
        Py_ssize_t length;
        const char *text = name ? PyUnicode_AsUTF8AndSize(name, &length) : NULL;
        if (text)
            ost_list_hash_add(&self->consistency.own.names, ost_hash_bytes(text, (size_t)length));
        Py_XDECREF(name);
        if (!text)
            return -1;
    }
    return 0;
}

int ost_py_reducer_init(ost_py_reducer *self, const char *name,
                        const ost_py_reducer_arguments *given, const ost_py_entries *params)
{
    self->name = name;
    self->consistency.subject =
        "the tensors (their number, order, shapes, types, memory layout or device) or the settings";
    return choose_context(self, given->context) < 0 || make_channel(self, given->group) < 0 ||
                   choose_op(self, given->op) < 0 || read_settings(self, given->loss_repeats) < 0 ||
                   ost_py_entries_of_gradients(&self->grads, given->grads, params) < 0
               ? -1
               : hash_names(self);
}

static int choose_registration(ost_py_reducer *self)
{
    PyObject *flag = ost_py_call_helper("orthostrat._job.settings", "flag", "(s)",
                                        "ORTHOSTRAT_REGISTER_BUFFERS");
    if (!flag)
        return -1;
    self->registers = flag == Py_True && ost_py_reducer_has_peers(self);
    Py_DECREF(flag);
    ost_py_reducer_add_digest(self, self->registers);
    return 0;
}

ost_py_buffer *ost_py_reducer_new_buffer(const ost_py_reducer *self, ost_type type, size_t count)
{
    return self->registers ? ost_py_registrable_buffer_new(self->device, type, count)
                           : ost_py_buffer_new(self->device, type, count);
}

int ost_py_reducer_set_device(ost_py_reducer *self, int32_t device)
{
    self->device = device == OST_ANY_DEVICE ? OST_CPU : device;
    ost_py_reducer_add_digest(self, self->device == OST_CPU);
    if (self->device == OST_CPU)
        return 0;
    ost_error error;
    return ost_py_check(ost_cuda_resolve_device(&self->device, 0, &error), &error) < 0
               ? -1
               : choose_registration(self);
}

static PyObject *list_weights(const ost_py_reducer *self, const ost_py_entries *params,
                              bool with_frozen)
{
    return ost_py_call_helper("orthostrat._interop.parameters", "weights", "(OOi)",
                              self->grads.sources, params ? params->sources : Py_None, with_frozen);
}

int ost_py_reducer_compare_weights(ost_py_reducer *self, const ost_py_entries *params)
{
    ost_py_consistency *consistency = &self->consistency;
    if (consistency->needs_equal_weights || !ost_py_reducer_has_peers(self))
        return 0;
    if (consistency->all && ost_py_reducer_check_members(self, true) < 0)
        return -1;
    /* Frozen weights may rightly differ: they can be shards, or a forward pass's statistics. */
    PyObject *weights = list_weights(self, params, false);
    const int result = weights ? ost_py_replicas_hash(weights, &consistency->own.weights) : -1;
    Py_XDECREF(weights);
    if (result == 0) {
        ost_py_consistency_clear(consistency);
        consistency->needs_equal_weights = true;
    }
    return result;
}

/* Makes the pending MismatchError name the first tensor that differs, if every member can take
 * part. */
static int find_difference(ost_py_reducer *self, const ost_py_entries *params)
{
    ost_py_consistency *consistency = &self->consistency;
    if (!ost_py_consistency_can_explain(consistency))
        return 0;
    PyErr_Clear();
    consistency->detail =
        ost_py_call_helper("orthostrat._interop.parameters", "first_difference", "(OOO)",
                           self->grads.sources, params ? params->sources : Py_None, self->group);
    if (!consistency->detail)
        return -1;
    (void)ost_py_reducer_check_members(self, true);
    return 0;
}

/* Unless the user asked for the copy, a mismatch is raised at the first step instead of here. */
static int copy_weights(ost_py_reducer *self, const ost_py_entries *params, PyObject *weights,
                        bool was_asked_for)
{
    ost_py_consistency *consistency = &self->consistency;
    if (ost_py_replicas_hash(weights, &consistency->own.weights) < 0)
        return -1;
    consistency->own.explains = true;
    const int result = ost_py_reducer_check_members(self, true);
    consistency->own.explains = false;
    if (result == 0)
        return ost_py_consistency_has_equal_weights(consistency)
                   ? 0
                   : ost_py_replicas_broadcast(weights, self->group);
    if (!ost_py_consistency_has_failed(consistency) || find_difference(self, params) < 0 ||
        was_asked_for)
        return -1;
    PyErr_Clear();
    return 0;
}

int ost_py_reducer_open(ost_py_reducer *self, PyObject *given_group, const ost_py_entries *params)
{
    long number;
    const bool broadcasts = ost_py_reducer_setting(self, OST_SETTING_PARAMETER_BROADCAST);
    const bool is_set = ost_py_reducer_is_set(self, OST_SETTING_PARAMETER_BROADCAST);
    if (count_channels(((ost_py_group *)given_group)->comm, 1, &number) < 0)
        return -1;
    self->copies_weights = broadcasts || !is_set;
    PyObject *weights = list_weights(self, params, true);
    if (!weights)
        return -1;
    const uint64_t count = (uint64_t)PyList_GET_SIZE(weights);
    ost_py_reducer_add_digest(self, count ? 2 * count + self->copies_weights : 0);
    const int result = self->copies_weights && count > 0 && ost_py_reducer_has_peers(self)
                           ? copy_weights(self, params, weights, is_set)
                           : 0;
    Py_DECREF(weights);
    return result;
}

int ost_py_reducer_traverse(const ost_py_reducer *self, visitproc visit, void *arg)
{
    Py_VISIT(self->context);
    Py_VISIT(self->grads.sources);
    return 0;
}

void ost_py_reducer_clear(ost_py_reducer *self)
{
    self->closed = true;
    ost_py_entries_free(&self->grads);
    Py_CLEAR(self->context);
    Py_CLEAR(self->group);
    Py_CLEAR(self->op);
    ost_py_consistency_clear(&self->consistency);
    ost_py_usage_clear(&self->usage);
}

int ost_py_reducer_require_open(const ost_py_reducer *self, const char *method)
{
    if (self->closed)
        PyErr_Format(ost_py_BackendError, "%s: this %s is closed", method, self->name);
    return self->closed ? -1 : 0;
}

int ost_py_reducer_enter(ost_py_reducer *self, const char *method)
{
    if (ost_py_reducer_require_open(self, method) < 0)
        return -1;
    if (self->busy) {
        PyErr_Format(PyExc_RuntimeError, "%s: another call on this %s is under way", method,
                     self->name);
        return -1;
    }
    self->busy = true;
    return 0;
}

int ost_py_reducer_read_force(ost_py_signature *signature, PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames)
{
    PyObject *given[OST_PY_MAX_PARAMETERS];
    return ost_py_parse(signature, args, nargs, kwnames, given) < 0 ? -1
                                                                    : ost_py_flag(given[0], false);
}

int ost_py_reducer_has_pending(const ost_py_reducer *self)
{
    int answer = 0;
    for (size_t i = 0; answer == 0 && i < self->grads.count; i++)
        answer = ost_py_entries_ask(&self->grads, i, OST_SOURCE_IS_PENDING);
    return answer;
}

bool ost_py_reducer_is_all_unused(const ost_py_reducer *self)
{
    for (size_t i = 0; i < self->usage.count; i++)
        if (self->usage.anywhere[i] && self->grads.items[i].kind != OST_ENTRY_FROZEN)
            return false;
    return self->usage.count > 0 && self->usage.is_known;
}

static const ost_py_reducer *open_reducer_of(PyObject *object)
{
    typedef struct {
        PyObject_HEAD
        ost_py_reducer base;
    } holder;
    const ost_py_reducer *self = &((holder *)object)->base;
    return ost_py_reducer_require_open(self, "an attribute") < 0 ? NULL : self;
}

PyObject *ost_py_reducer_get_factor(PyObject *object, void *Py_UNUSED(closure))
{
    const ost_py_reducer *self = open_reducer_of(object);
    if (!self)
        return NULL;
    const bool sums = PyUnicode_CompareWithASCIIString(self->op, ost_redop_name(OST_SUM)) == 0;
    return PyFloat_FromDouble((sums ? self->group->comm->members.size : 1) / (double)self->divisor);
}

PyObject *ost_py_reducer_get_peers(PyObject *object, void *Py_UNUSED(closure))
{
    const ost_py_reducer *self = open_reducer_of(object);
    return self ? Py_NewRef(ost_py_reducer_has_peers(self) ? (PyObject *)self->group : Py_None)
                : NULL;
}

PyObject *ost_py_reducer_checksum(PyObject *Py_UNUSED(object), PyObject *tensor)
{
    ost_list_hash hash;
    PyObject *list = Py_BuildValue("[O]", tensor);
    const int result = list ? ost_py_replicas_hash(list, &hash) : -1;
    Py_XDECREF(list);
    return result < 0 ? NULL : PyLong_FromUnsignedLongLong(hash.ordered);
}

int ost_py_reducer_check_members(ost_py_reducer *self, bool wait)
{
    return wait || ost_py_consistency_has_failed(&self->consistency)
               ? ost_py_consistency_verify(&self->consistency, self->group, self->name)
               : ost_py_consistency_post(&self->consistency, self->group);
}
