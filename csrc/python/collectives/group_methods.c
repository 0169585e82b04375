/* The methods of Group: every collective starts here.
 *
 * A collective's method only says which argument plays which role, and calls ost_py_run (entry.c).
 * From there work.c borrows and validates the tensors, and dispatch.c posts the request to the
 * core.
 *
 * To add a collective, add its kind and its row of rules to op/op.h and op/op.c, a function and a
 * METHOD entry to this file, its signature to orthostrat/_core.pyi, and a case to each backend that
 * cannot run it as an existing kind. */
#include "python/group/group.h"

#include "comm/submit.h"
#include "python/args.h"
#include "python/collectives/connect.h"
#include "python/collectives/control_link.h"
#include "python/collectives/entry.h"
#include "python/collectives/objects.h"
#include "python/errors.h"
#include "python/group/locality.h"
#include "python/job/job.h"

#define PARAMETERS PyObject *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames

/* Declares `given`, the arguments in the order of their names, or returns with an exception. */
#define PARSE(required_, positional_, ...)                             \
    static ost_py_signature signature = {.function = __func__,         \
                                         .names = {__VA_ARGS__},       \
                                         .required = (required_),      \
                                         .positional = (positional_)}; \
    PyObject *given[OST_PY_MAX_PARAMETERS];                            \
    if (ost_py_parse(&signature, args, nargs, kwnames, given) < 0)     \
    return NULL

/* Runs a method whose last two arguments, from index `mode` on, are sync_op and stream. */
#define RUN(kind, mode, ...)                                     \
    ost_py_run(self, &(ost_py_call){.method = (kind),            \
                                    .sync_op = given[mode],      \
                                    .stream = given[(mode) + 1], \
                                    __VA_ARGS__})

static PyObject *all_reduce(PARAMETERS)
{
    PARSE(1, 2, "tensor", "op", "out", "sync_op", "stream");
    return RUN(OST_ALL_REDUCE, 3, .tensor = given[0], .op = given[1],
               .out = ost_py_given(given[2]) ? given[2] : NULL);
}

static PyObject *broadcast(PARAMETERS)
{
    PARSE(2, 2, "tensor", "root", "sync_op", "stream");
    return RUN(OST_BROADCAST, 2, .tensor = given[0], .root = given[1]);
}

static PyObject *reduce(PARAMETERS)
{
    PARSE(2, 3, "tensor", "root", "op", "sync_op", "stream");
    return RUN(OST_REDUCE, 3, .tensor = given[0], .root = given[1], .op = given[2]);
}

static PyObject *all_gather(PARAMETERS)
{
    PARSE(2, 2, "out", "tensor", "counts", "sync_op", "stream");
    return RUN(OST_ALL_GATHER, 3, .out = given[0], .tensor = given[1], .counts = given[2]);
}

static PyObject *reduce_scatter(PARAMETERS)
{
    PARSE(2, 3, "out", "tensor", "op", "counts", "sync_op", "stream");
    return RUN(OST_REDUCE_SCATTER, 4, .out = given[0], .tensor = given[1], .op = given[2],
               .counts = given[3]);
}

static PyObject *all_to_all(PARAMETERS)
{
    PARSE(2, 2, "out", "tensor", "counts", "out_counts", "sync_op", "stream");
    return RUN(OST_ALL_TO_ALL, 4, .out = given[0], .tensor = given[1], .counts = given[2],
               .out_counts = given[3]);
}

static PyObject *gather(PARAMETERS)
{
    PARSE(3, 3, "out", "tensor", "root", "sync_op", "stream");
    return RUN(OST_GATHER, 3, .out = given[0], .tensor = given[1], .root = given[2]);
}

static PyObject *scatter(PARAMETERS)
{
    PARSE(3, 3, "out", "tensor", "root", "sync_op", "stream");
    return RUN(OST_SCATTER, 3, .out = given[0], .tensor = given[1], .root = given[2]);
}

static PyObject *send(PARAMETERS)
{
    PARSE(1, 2, "tensor", "peer", "sync_op", "stream");
    return RUN(OST_SEND, 2, .tensor = given[0], .root = given[1]);
}

static PyObject *recv(PARAMETERS)
{
    PARSE(1, 2, "tensor", "peer", "sync_op", "stream");
    return RUN(OST_RECV, 2, .tensor = given[0], .root = given[1]);
}

/* Returns a task, whose _source method names the sender. */
static PyObject *recv_any(PyObject *self, PyObject *tensor)
{
    return ost_py_run(
        self, &(ost_py_call){
                  .method = OST_RECV, .tensor = tensor, .from_any = true, .sync_op = Py_False});
}

static PyObject *send_partial(PARAMETERS)
{
    PARSE(1, 4, "tensor", "peer", "num", "id", "sync_op", "stream");
    return RUN(OST_SEND_PARTIAL, 4, .tensor = given[0], .root = given[1], .num = given[2],
               .id = given[3]);
}

static PyObject *recv_partial(PARAMETERS)
{
    PARSE(1, 4, "tensor", "peer", "num", "id", "sync_op", "stream");
    return RUN(OST_RECV_PARTIAL, 4, .tensor = given[0], .root = given[1], .num = given[2],
               .id = given[3]);
}

static PyObject *all_gather_partial(PARAMETERS)
{
    PARSE(4, 4, "out", "tensor", "num", "id", "sync_op", "stream");
    return RUN(OST_ALL_GATHER_PARTIAL, 4, .out = given[0], .tensor = given[1], .num = given[2],
               .id = given[3]);
}

static PyObject *barrier(PARAMETERS)
{
    PARSE(0, 0, "sync_op");
    return ost_py_run(self, &(ost_py_call){.method = OST_BARRIER, .sync_op = given[0]});
}

static PyObject *broadcast_object(PARAMETERS)
{
    PARSE(2, 2, "obj", "root");
    return ost_py_broadcast_object(self, given[0], given[1]);
}

static PyObject *all_gather_object(PARAMETERS)
{
    PARSE(1, 1, "obj");
    return ost_py_all_gather_object(self, given[0]);
}

static PyObject *connect(PARAMETERS)
{
    PARSE(0, 1, "device");
    const ost_py_connection connection = {.group = self};
    return ost_py_connect(&connection, 1, given[0]) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *close_group(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    ost_comm *comm = ((ost_py_group *)self)->comm;
    ost_comm_retain(comm);
    const bool failed = ost_py_group_close((ost_py_group *)self) < 0 || ost_control_close(comm) < 0;
    ost_comm_release(comm);
    if (failed)
        return NULL;
    ost_py_work_reclaim();
    Py_RETURN_NONE;
}

static PyObject *abort_group(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    ost_abort(((ost_py_group *)self)->comm);
    Py_RETURN_NONE;
}

/* For a group that carries only barriers and objects, among ranks that train on GPUs. */
static PyObject *borrow_device(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    ((ost_py_group *)self)->comm->borrows_device = true;
    Py_RETURN_NONE;
}

static PyObject *mark_attended(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    ((ost_py_group *)self)->comm->is_attended = true;
    Py_RETURN_NONE;
}

/* Calls that are pending keep the timeout that they were posted with. */
static PyObject *set_timeout(PyObject *self, PyObject *seconds)
{
    int64_t timeout;
    if (ost_py_read_timeout(seconds, &timeout) < 0)
        return NULL;
    ((ost_py_group *)self)->timeout = timeout;
    Py_RETURN_NONE;
}

/* For one call with a timeout of its own, which other threads' calls must not get. */
static PyObject *with_timeout(PyObject *self, PyObject *seconds)
{
    int64_t timeout;
    if (ost_py_read_timeout(seconds, &timeout) < 0)
        return NULL;
    ost_py_group *copy = ost_py_group_copy((ost_py_group *)self);
    if (copy)
        copy->timeout = timeout;
    return (PyObject *)copy;
}

/* Only before the handle's first call, as pending requests point to its label. */
static PyObject *set_name(PyObject *self, PyObject *name)
{
    if (!PyUnicode_Check(name))
        return PyErr_Format(PyExc_TypeError, "name must be a str, not %s", Py_TYPE(name)->tp_name);
    return ost_py_group_set_name((ost_py_group *)self, name) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *backend_for(PARAMETERS)
{
    PARSE(1, 1, "tensor");
    ost_tensor tensor;
    if (ost_py_view_peek(given[0], &tensor) < 0)
        return NULL;
    return ost_py_name_backend((ost_py_group *)self, tensor.device);
}

static PyObject *mpi_comm(PyObject *self, PyObject *Py_UNUSED(none))
{
    if (ost_py_group_is_joined((ost_py_group *)self))
        return PyErr_Format(ost_py_BackendError,
                            "a joined group has no MPI communicator, as it is no part of the job");
    return ost_py_call_helper("orthostrat._job", "mpi_comm", "(O)", self);
}

static PyObject *is_member(PyObject *self, PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(((ost_py_group *)self)->comm->position >= 0);
}

static PyObject *get_group_rank(PARAMETERS)
{
    PARSE(1, 1, "global_rank");
    int64_t rank;
    if (ost_py_integer(given[0], "global_rank", &rank) < 0)
        return NULL;
    const ost_comm *comm = ((ost_py_group *)self)->comm;
    const int32_t position = comm->position < 0 ? -1 : ost_ranks_find(&comm->members, rank);
    if (position < 0 && comm->position >= 0)
        return PyErr_Format(ost_py_StrategyError, "rank %S is not in %R", given[0], self);
    return PyLong_FromLong(position);
}

static PyObject *get_global_rank(PARAMETERS)
{
    PARSE(1, 1, "rank");
    int64_t position;
    if (ost_py_integer(given[0], "rank", &position) < 0)
        return NULL;
    const ost_comm *comm = ((ost_py_group *)self)->comm;
    if (comm->position < 0)
        return PyLong_FromLong(-1);
    if (position < 0 || position >= comm->members.size)
        return PyErr_Format(ost_py_StrategyError, "%R has no position %S", self, given[0]);
    return PyLong_FromLong(ost_ranks_at(&comm->members, (int32_t)position));
}

/* Also serves copy and deepcopy: a copy of a model should use the groups of the original. */
static PyObject *itself(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return Py_NewRef(self);
}

#define METHOD(name, parameters, summary)                       \
    {#name, OST_PY_METHOD(name), METH_FASTCALL | METH_KEYWORDS, \
     #name "($self, /, " parameters ")\n--\n\n" summary}
#define MODE "sync_op=True, stream=None"

static PyMethodDef methods[] = {
    METHOD(all_reduce, "tensor, op='sum', *, out=None, " MODE,
           "Reduce across the members, in place unless out is given."),
    METHOD(broadcast, "tensor, root, *, " MODE, "Copy the root's tensor into everyone's."),
    METHOD(reduce, "tensor, root, op='sum', *, " MODE, "Reduce into the root's tensor alone."),
    METHOD(all_gather, "out, tensor, *, counts=None, " MODE,
           "Join every member's tensor in out. counts gives each member's rows."),
    METHOD(reduce_scatter, "out, tensor, op='sum', *, counts=None, " MODE,
           "Reduce across the members, and keep this member's part in out."),
    METHOD(all_to_all, "out, tensor, *, counts=None, out_counts=None, " MODE,
           "Send part i of tensor to member i, and put member i's part for this one in part i of "
           "out."),
    METHOD(gather, "out, tensor, root, *, " MODE, "Join every member's tensor in the root's out."),
    METHOD(scatter, "out, tensor, root, *, " MODE,
           "Put part i of the root's tensor in member i's out."),
    METHOD(send, "tensor, peer=None, *, " MODE,
           "Send to peer. It finishes once peer has received."),
    METHOD(recv, "tensor, peer=None, *, " MODE, "Receive peer's next message."),
    METHOD(send_partial, "tensor, peer=None, num=None, id=None, *, " MODE,
           "Send slice id of num equal slices of the flattened tensor."),
    METHOD(recv_partial, "tensor, peer=None, num=None, id=None, *, " MODE,
           "Receive into slice id of num equal slices of the flattened tensor."),
    METHOD(all_gather_partial, "out, tensor, num, id, *, " MODE,
           "Join in out every member's slice id of num equal slices of its flattened tensor."),
    METHOD(barrier, "*, sync_op=True",
           "Wait until every member has called. It does not wait for GPUs."),
    METHOD(broadcast_object, "obj, root", "Return the root's object, which is sent as a pickle."),
    METHOD(all_gather_object, "obj",
           "Return a list of every member's object. Each is sent as a pickle."),
    METHOD(connect, "device=None",
           "Connect now rather than at first use: for CPU tensors, or on that CUDA device."),
    METHOD(backend_for, "tensor", "The name of the backend that would carry this tensor."),
    METHOD(get_group_rank, "global_rank", "That rank's position in the group; -1 on a non-member."),
    METHOD(get_global_rank, "rank", "The global rank at that position; -1 on a non-member."),
    {"mpi_comm", mpi_comm, METH_NOARGS,
     "mpi_comm($self, /)\n--\n\nA new mpi4py communicator of the members, in the group's order.\n"
     "All members call it, and the caller frees it."},
    {"is_member", is_member, METH_NOARGS,
     "is_member($self, /)\n--\n\nWhether this rank is in the group."},
    {"close", close_group, METH_NOARGS,
     "close($self, /)\n--\n\nFinish this rank's pending operations and end the communicator.\n"
     "Members call it at the same point. Other handles on it reconnect."},
    {"stats", ost_py_group_stats, METH_NOARGS,
     "stats($self, /)\n--\n\nThis rank's finished calls on the group, their bytes and seconds, "
     "and\n"
     "how long it waited for each member on its host. Nothing is sent."},
    {"_abort", abort_group, METH_NOARGS, NULL},
    {"_borrow_device", borrow_device, METH_NOARGS, NULL},
    {"_mark_attended", mark_attended, METH_NOARGS, NULL},
    {"_recv_any", recv_any, METH_O, NULL},
    {"_set_timeout", set_timeout, METH_O, NULL},
    {"_with_timeout", with_timeout, METH_O, NULL},
    {"_set_name", set_name, METH_O, NULL},
    {"__enter__", itself, METH_NOARGS, NULL},
    {"__exit__", close_group, METH_VARARGS, NULL},
    {"__copy__", itself, METH_NOARGS, NULL},
    {"__deepcopy__", itself, METH_O, NULL},
    {0},
};

int ost_py_add_group(PyObject *module)
{
    return ost_py_group_add_type(module, methods);
}
