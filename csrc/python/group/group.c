/* Creates, finds, closes and frees Group handles. */
#include "python/group/group.h"

#include <structmember.h>

#include "comm/failure.h"
#include "comm/lifecycle.h"
#include "python/args.h"
#include "python/backends/backends.h"
#include "python/errors.h"
#include "python/gil.h"
#include "python/job/job.h"
#include "python/settings/context.h"

static PyTypeObject *group_type;
static ost_py_group *newest; /* all handles, for get_group */
static PyObject *world;
_Thread_local uint64_t ost_py_current_strategy;

bool ost_py_is_group(PyObject *object)
{
    return Py_IS_TYPE(object, group_type);
}

void ost_py_group_set_context(ost_py_group *group, ost_py_context *context)
{
    Py_SETREF(group->context, (ost_py_context *)Py_NewRef(context));
}

int ost_py_group_set_name(ost_py_group *group, PyObject *name)
{
    const char *text = name ? PyUnicode_AsUTF8(name) : "";
    if (!text)
        return -1;
    *group->label = '\0';
    if (*text)
        snprintf(group->label, sizeof group->label, "'%.32s'", text);
    if (*group->channel)
        ost_text_append(group->label, sizeof group->label, "%s(channel '%s')", *text ? " " : "",
                        group->channel);
    /* A message is one line, and must not steer a terminal. */
    for (char *at = group->label; *at; at++)
        if ((unsigned char)*at < ' ' || *at == '\x7f')
            *at = '?';
    Py_XSETREF(group->name, Py_XNewRef(name));
    return 0;
}

static ost_py_group *add_handle(ost_py_group *group)
{
    if ((group->older = newest))
        newest->newer = group;
    return newest = group;
}

ost_py_group *ost_py_group_copy(const ost_py_group *group)
{
    ost_py_group *copy = (ost_py_group *)group_type->tp_alloc(group_type, 0);
    if (!copy)
        return NULL;
    ost_comm_retain(copy->comm = group->comm);
    copy->timeout = group->timeout;
    copy->closed = group->closed;
    copy->name = Py_XNewRef(group->name);
    memcpy(copy->label, group->label, sizeof copy->label);
    memcpy(copy->channel, group->channel, sizeof copy->channel);
    copy->context = (ost_py_context *)Py_NewRef(group->context);
    copy->strategy = group->strategy;
    return add_handle(copy);
}

/* The channel says so, as it is all that the two ends of a link are sure to agree on. */
static int32_t sender_on(const char *channel)
{
    static const char *const LINKS[] = {OST_PY_LINK_CHANNEL "forward.",
                                        OST_PY_LINK_CHANNEL "backward."};
    for (size_t i = 0; i < OST_LENGTH(LINKS); i++)
        if (strncmp(channel, LINKS[i], strlen(LINKS[i])) == 0)
            return (int32_t)strtol(channel + strlen(LINKS[i]), NULL, 10);
    return -1;
}

ost_py_group *ost_py_group_in(ost_job *job, const ost_ranks *members, const char *channel,
                              size_t channel_length)
{
    const uint64_t id = ost_comm_id(job, members, channel, channel_length);
    ost_comm *comm;
    ost_error error;
    if (ost_py_check(ost_comm_acquire(job, id, members, &comm, &error), &error) < 0)
        return NULL;
    ost_py_group *group = (ost_py_group *)group_type->tp_alloc(group_type, 0);
    if (!group) {
        ost_comm_release(comm);
        return NULL;
    }
    group->comm = comm;
    group->timeout = comm->job->settings.timeout;
    group->strategy = ost_py_current_strategy;
    group->context = (ost_py_context *)Py_NewRef(ost_py_process_context);
    return add_handle(group);
}

PyObject *ost_py_group_new(const ost_ranks *members, PyObject *channel, PyObject *name)
{
    if (channel && !PyUnicode_Check(channel))
        return PyErr_Format(PyExc_TypeError, "channel must be a str, not %s",
                            Py_TYPE(channel)->tp_name);
    Py_ssize_t channel_length = 0;
    const char *channel_text = channel ? PyUnicode_AsUTF8AndSize(channel, &channel_length) : "";
    ost_job *job = channel_text ? ost_py_job() : NULL;
    ost_error error;
    if (!job || ost_py_check(ost_ranks_check(members, job->settings.size, &error), &error) < 0)
        return NULL;
    if (!(job = ost_py_job_bootstrapped()))
        return NULL;
    ost_py_group *group = ost_py_group_in(job, members, channel_text, (size_t)channel_length);
    if (group) {
        snprintf(group->channel, sizeof group->channel, "%.32s", channel_text);
        group->comm->sender = sender_on(channel_text);
    }
    if (group && ost_py_group_set_name(group, name) < 0)
        Py_CLEAR(group);
    return (PyObject *)group;
}

static void dealloc(PyObject *self)
{
    ost_py_group *group = (ost_py_group *)self;
    *(group->newer ? &group->newer->older : &newest) = group->older;
    if (group->older)
        group->older->newer = group->newer;
    if (group->weak_references)
        PyObject_ClearWeakRefs(self);
    ost_comm_release(group->comm);
    Py_XDECREF(group->name);
    Py_DECREF(group->context);
    PyMem_Free(group->options);
    PyTypeObject *type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

static int apply_options(const ost_py_group *group)
{
    if (!group->options || ost_comm_configure(group->comm, group->options))
        return 0;
    ost_error error;
    ost_error_set(&error, OST_ERR_STRATEGY,
                  "this nccl_config conflicts with the one that the group's communicator already "
                  "has; for a second communicator, use another channel");
    ost_error_prefix_group(group->comm, group->label, "", &error);
    ost_py_raise(&error);
    return -1;
}

/* Gives every other open handle of a closed communicator a new one. They get it at once rather than
 * at their next use, so that a failure of the new communicator reaches all of them. */
static int reconnect_handles(ost_comm *closed)
{
    ost_error error;
    ost_comm *fresh;
    if (ost_py_check(ost_comm_acquire(closed->job, closed->id, &closed->members, &fresh, &error),
                     &error) < 0)
        return -1;
    fresh->sender = closed->sender;
    int result = 0;
    for (ost_py_group *each = newest; result == 0 && each; each = each->older) {
        if (each->comm != closed || each->closed)
            continue;
        ost_comm_retain(each->comm = fresh);
        ost_comm_release(closed);
        result = apply_options(each);
    }
    ost_comm_release(fresh);
    return result;
}

int ost_py_group_close(ost_py_group *group)
{
    if (group->closed)
        return 0;
    ost_comm *comm = group->comm;
    ost_comm_retain(comm);
    ost_py_waiter waiter = ost_py_waiter_begin();
    const bool finished = ost_comm_close(comm, &waiter.base);
    ost_py_waiter_end(&waiter);
    /* Ctrl-C may have come after the close, in the wait for the device. */
    group->closed = finished || comm->closed;
    int result = 0;
    if (comm->closed && !comm->job->stopped)
        result = comm->job->settings.unique_id ? ost_py_joined_job_stop(comm->job)
                                               : reconnect_handles(comm);
    ost_comm_release(comm);
    return finished ? result : -1;
}

ost_comm *ost_py_group_comm(ost_py_group *group, ost_kind method)
{
    const ost_comm *comm = group->comm;
    ost_error error;
    if (ost_job_check(comm->job, &error) == OST_OK) {
        if (group->closed)
            ost_error_set(&error, OST_ERR_BACKEND, "this handle is closed; make the group again");
        else if (comm->position < 0)
            ost_error_set(&error, OST_ERR_STRATEGY, "this rank is not a member");
        else
            return group->comm;
    }
    ost_error_prefix_group(comm, group->label, ost_rules[method].name, &error);
    ost_py_raise(&error);
    return NULL;
}

void ost_py_group_explain(const ost_py_group *group, ost_kind method, const char *argument)
{
    /* A framework that cannot export a tensor raises an exception of its own choosing. */
    const bool from_framework =
        argument && !PyErr_ExceptionMatches(ost_py_BackendError) &&
        (PyErr_ExceptionMatches(PyExc_BufferError) || PyErr_ExceptionMatches(PyExc_RuntimeError));
    PyObject *class = PyErr_ExceptionMatches(PyExc_TypeError) ? PyExc_TypeError
                      : PyErr_ExceptionMatches(PyExc_ValueError) || from_framework
                          ? PyExc_ValueError
                          : NULL;
    if (!class)
        return;
    ost_error place;
    ost_error_set(&place, OST_ERR_VALUE, "%s%s", argument ? argument : "",
                  argument ? " cannot be used: " : "");
    ost_error_prefix_group(group->comm, group->label, ost_rules[method].name, &place);
    PyObject *refusal = ost_py_take_exception();
    PyObject *reason = PyObject_Str(refusal);
    Py_DECREF(refusal);
    /* A framework's further lines are its C++ stack. */
    const Py_ssize_t line_end =
        reason && from_framework ? PyUnicode_FindChar(reason, '\n', 0, PY_SSIZE_T_MAX, 1) : -1;
    if (line_end > 0)
        Py_SETREF(reason, PyUnicode_Substring(reason, 0, line_end));
    if (reason)
        PyErr_Format(class, "%s%U", place.message, reason);
    Py_XDECREF(reason);
}

int ost_py_group_configure(ost_py_group *group, PyObject *timeout, PyObject *nccl_config)
{
    if (ost_py_given(timeout) && ost_py_read_timeout(timeout, &group->timeout) < 0)
        return -1;
    if (!ost_py_given(nccl_config))
        return 0;
    if (!(group->options = PyMem_Malloc(OST_OPTIONS_BYTES))) {
        PyErr_NoMemory();
        return -1;
    }
    return ost_py_device_options(nccl_config, group->options) < 0 ? -1 : apply_options(group);
}

static PyObject *new_group(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs,
                           PyObject *kwnames)
{
    enum { RANKS, KEEP_ORDER, CHANNEL, TIMEOUT, NCCL_CONFIG };
    static ost_py_signature signature = {
        .function = "new_group",
        .names = {"ranks", "keep_order", "channel", "timeout", "nccl_config"},
        .required = 1,
        .positional = 1};
    PyObject *given[OST_PY_MAX_PARAMETERS];
    if (ost_py_parse(&signature, args, nargs, kwnames, given) < 0)
        return NULL;
    const int keep_order = ost_py_flag(given[KEEP_ORDER], false);
    ost_ranks members;
    if (keep_order < 0 ||
        (keep_order && ost_py_require_order(given[RANKS], "with keep_order, ranks") < 0) ||
        ost_py_ranks_from(given[RANKS], &members) < 0)
        return NULL;
    if (!keep_order)
        ost_ranks_sort(&members);
    PyObject *group = ost_py_group_new(&members, given[CHANNEL], NULL);
    ost_ranks_free(&members);
    if (group &&
        ost_py_group_configure((ost_py_group *)group, given[TIMEOUT], given[NCCL_CONFIG]) < 0)
        Py_CLEAR(group);
    return group;
}

static bool is_live(const ost_py_group *group, const ost_job *job)
{
    return group->comm->job == job && !group->closed;
}

static PyObject *get_world(const ost_job *job)
{
    if (!world || !is_live((ost_py_group *)world, job)) {
        const ost_ranks everyone = ost_ranks_range(0, job->settings.size);
        PyObject *name = PyUnicode_FromString("world");
        PyObject *made = name ? ost_py_group_new(&everyone, NULL, name) : NULL;
        Py_XDECREF(name);
        if (!made)
            return NULL;
        ((ost_py_group *)made)->strategy = 0;
        Py_XSETREF(world, made);
    }
    return Py_NewRef(world);
}

void ost_py_forget_world(void)
{
    Py_CLEAR(world);
}

/* A joined group's id is a hash of its unique id, so no group of the job has it. */
static ost_py_group *find_joined(uint64_t id)
{
    for (ost_py_group *each = newest; each; each = each->older) {
        const ost_job *job = each->comm->job;
        if (each->comm->id == id && job->settings.unique_id && !job->stopped && !each->closed)
            return each;
    }
    return NULL;
}

static PyObject *get_group(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs,
                           PyObject *kwnames)
{
    static ost_py_signature signature = {.function = "get_group", .names = {"id"}, .positional = 1};
    PyObject *given[OST_PY_MAX_PARAMETERS];
    int64_t id = 0;
    if (ost_py_parse(&signature, args, nargs, kwnames, given) < 0 ||
        (given[0] && ost_py_integer(given[0], "id", &id) < 0))
        return NULL;
    ost_py_group *found = id == 0 ? NULL : find_joined((uint64_t)id);
    if (found)
        return Py_NewRef(found);
    const ost_job *job = id == 0 ? ost_py_job_bootstrapped() : ost_py_job();
    if (!job)
        return NULL;
    PyObject *everyone = id == 0 ? get_world(job) : NULL;
    if (id == 0 && (!everyone || !((ost_py_group *)everyone)->comm->failed))
        return everyone;
    Py_XDECREF(everyone);
    /* The oldest handle that works, or else the oldest. */
    for (ost_py_group *each = newest; each; each = each->older)
        if (is_live(each, job) && each->comm->id == (uint64_t)id &&
            (!found || found->comm->failed || !each->comm->failed))
            found = each;
    return found ? Py_NewRef(found)
                 : PyErr_Format(PyExc_KeyError, "this process holds no open group with id %S",
                                given[0]);
}

static PyMethodDef functions[] = {
    {"new_group", OST_PY_METHOD(new_group), METH_FASTCALL | METH_KEYWORDS,
     "new_group(ranks, *, keep_order=False, channel='', timeout=None, nccl_config=None)\n--\n\n"
     "A group of these global ranks, sorted unless keep_order. Nothing is sent: only\n"
     "members need call it, in any order."},
    {"get_group", OST_PY_METHOD(get_group), METH_FASTCALL | METH_KEYWORDS,
     "get_group(id=0)\n--\n\nThe live group with this id; 0 is the world."},
    {0},
};

int ost_py_group_add_type(PyObject *module, PyMethodDef *methods)
{
    static PyMemberDef members[] = {
        {"__weaklistoffset__", T_PYSSIZET, offsetof(ost_py_group, weak_references), READONLY, NULL},
        {0}};
    PyType_Slot slots[] = {{Py_tp_doc,
                            "Some ranks that communicate. Made by new_group or by a strategy.\n\n"
                            "Roots and peers are positions in the group, and outputs come first."},
                           {Py_tp_dealloc, dealloc},
                           {Py_tp_repr, ost_py_group_repr},
                           {Py_tp_methods, methods},
                           {Py_tp_getset, ost_py_group_attributes},
                           {Py_tp_members, members},
                           {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat.Group",
                        .basicsize = sizeof(ost_py_group),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                        .slots = slots};
    group_type = ost_py_add_type(module, &spec, NULL);
    return group_type ? PyModule_AddFunctions(module, functions) : -1;
}
