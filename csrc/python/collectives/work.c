/* Turns a call's Python arguments into a validated request. */
#include "python/collectives/work.h"

#include "device/device.h"
#include "device/graphs.h"
#include "op/validate.h"
#include "python/args.h"
#include "python/backends/backends.h"
#include "python/collectives/in_flight.h"
#include "python/collectives/scratch.h"
#include "python/collectives/staging.h"
#include "python/errors.h"
#include "python/settings/context.h"
#include "python/sites.h"
#include "python/tensor/fake.h"
#include "python/tensor/redop.h"

/* Most calls end before the next begins, so one spare work saves nearly every allocation. */
static ost_py_work *spare;

/* The Python arguments for what a call sends, or for what it receives. */
typedef struct {
    PyObject *tensor; /* NULL if this rank takes no part in the side */
    PyObject *list;   /* a tuple of its tensors, if it is a list; owned */
    PyObject *counts; /* a tuple, or NULL; owned */
} side;

void ost_py_work_drop_tensors(ost_py_work *work)
{
    while (work->held > 0)
        ost_py_view_release(&work->holds[--work->held]);
    ost_dl_managed *scratch = work->scratch;
    work->scratch = NULL;
    if (scratch)
        ost_py_scratch_release(scratch);
}

static void destroy(ost_py_work *work)
{
    if (work->staging && !ost_job_is_inherited(work->request.comm->job))
        ost_py_staging_free(work->staging);
    ost_py_in_flight_remove(work);
    ost_py_work_drop_tensors(work);
    if (work->extra)
        PyMem_Free(work->extra);
    ost_comm_release(work->request.comm);
    Py_DECREF(work->group);
    if (spare)
        PyMem_Free(work);
    else
        spare = work;
}

/* A captured call lets its tensors go with its task, and their framework may then reuse the memory
 * on the call's stream. So that stream must follow the call's branch of the graph. Whoever waited
 * for a call in place has its only tensor, which keeps the overlap of DDP's futures. */
static void join_before_dropping(const ost_py_work *work)
{
    const ost_request *request = &work->request;
    const ost_op *op = &request->op;
    if (!request->branch.node || ost_job_is_inherited(request->comm->job) ||
        (request->was_awaited && op->send.data && op->send.data == op->recv.data))
        return;
    PyObject *pending = ost_py_take_exception();
    void *current;
    if (ost_py_work_current_stream(work, &current) == 0)
        ost_cuda_join_branch(op->device, request->stream, request->branch, current);
    PyErr_Clear();
    ost_py_restore_exception(pending);
}

void ost_py_work_release(ost_py_work *work)
{
    if (--work->references > 0)
        return;
    if (work->request.captured)
        join_before_dropping(work);
    if (ost_request_abandon(&work->request))
        destroy(work);
}

void ost_py_work_reclaim(void)
{
    for (ost_request *request = ost_requests_reclaim(), *next; request; request = next) {
        next = request->next;
        destroy((ost_py_work *)request);
    }
}

ost_site ost_py_find_site(const ost_request *request)
{
    const ost_job *job = request->comm->job;
    if (!OST_SITES_ENABLED || ost_job_is_inherited(job))
        return 0;
    const ost_site site = ost_py_site();
    if (job->record->lines.count != ost_py_lines.count)
        ost_lines_update(&job->record->lines, &ost_py_lines);
    return site;
}

static ost_py_work *allocate(ost_py_group *group, ost_comm *comm)
{
    ost_py_work *work = spare ? spare : PyMem_Malloc(sizeof *work);
    if (!work)
        return (ost_py_work *)PyErr_NoMemory();
    spare = NULL;
    ost_request_init(&work->request);
    ost_comm_retain(comm);
    work->request.comm = comm;
    work->request.group_name = group->label;
    work->request.timeout = group->timeout;
    work->request.strategy = group->strategy;
    work->request.ordering = group->context->ordering;
    work->references = 1;
    work->group = (ost_py_group *)Py_NewRef(group);
    work->held = 0;
    work->exchange = NULL;
    work->scratch = NULL;
    work->tensors = work->two_tensors;
    work->holds = work->two_holds;
    work->extra = NULL;
    work->staging = NULL;
    work->place = NULL;
    return work;
}

static int read_scalars(const ost_py_call *call, ost_args *args)
{
    const ost_rule *rule = &ost_rules[call->method];
    if (call->op && ost_py_read_redop(call->op, &args->redop) < 0)
        return -1;
    if (call->from_any)
        return 0;
    if (rule->pairwise && !ost_py_given(call->root)) {
        if (args->size != 2) {
            PyErr_Format(PyExc_ValueError, "peer may be left out only in a group of 2, not of %d",
                         args->size);
            return -1;
        }
        args->root = 1 - args->position;
    } else if (call->root &&
               ost_py_integer(call->root, rule->rooted ? "root" : "peer", &args->root) < 0) {
        return -1;
    }
    if (!rule->send.sliced && !rule->recv.sliced)
        return 0;
    if (!call->num || !call->id) {
        PyErr_SetString(PyExc_TypeError, "both num and id are required");
        return -1;
    }
    return ost_py_integer(call->num, "num", &args->slices) < 0
               ? -1
               : ost_py_integer(call->id, "id", &args->slice);
}

/* For a side with one part per member: copies its sequences, which other threads could change. */
static int open_side(side *given, PyObject *counts, const char *counts_name)
{
    if (!given->tensor)
        return 0;
    if ((PyList_Check(given->tensor) || PyTuple_Check(given->tensor)) &&
        !(given->list = PySequence_Tuple(given->tensor)))
        return -1;
    if (ost_py_given(counts) && ost_py_require_order(counts, counts_name) < 0)
        return -1;
    if (ost_py_given(counts) && !(given->counts = PySequence_Tuple(counts))) {
        if (PyErr_ExceptionMatches(PyExc_TypeError))
            PyErr_Format(PyExc_TypeError, "%s must be a sequence of integers, not %s", counts_name,
                         Py_TYPE(counts)->tp_name);
        return -1;
    }
    return 0;
}

static size_t length_of(PyObject *tuple, size_t otherwise)
{
    return tuple ? (size_t)PyTuple_GET_SIZE(tuple) : otherwise;
}

/* Moves the work's arrays into one block that also has room for each side's parts and counts. */
static int make_room(ost_py_work *work, const side *send, const side *recv, ost_args *args)
{
    const size_t tensors = length_of(send->list, 1) + length_of(recv->list, 1);
    const size_t members = (size_t)args->size;
    work->extra = PyMem_Malloc(tensors * (sizeof(ost_tensor) + sizeof(ost_py_hold)) +
                               2 * members * (sizeof(ost_part) + sizeof(int64_t)));
    if (!work->extra) {
        PyErr_NoMemory();
        return -1;
    }
    work->tensors = work->extra;
    work->holds = (ost_py_hold *)(work->tensors + tensors);
    args->send.parts = (ost_part *)(work->holds + tensors);
    args->recv.parts = args->send.parts + members;
    int64_t *counts = (int64_t *)(args->recv.parts + members);
    args->send.counts = send->counts ? counts : NULL;
    args->recv.counts = recv->counts ? counts + members : NULL;
    return 0;
}

/* A list of the wrong length is refused here, before its size can matter. */
static int check_length(PyObject *tuple, const char *name, int32_t size)
{
    if (!tuple || PyTuple_GET_SIZE(tuple) == size)
        return 0;
    PyErr_Format(PyExc_ValueError, "%s has %zd entries, but the group has %d members", name,
                 PyTuple_GET_SIZE(tuple), size);
    return -1;
}

static int open_parted_sides(ost_py_work *work, const ost_py_call *call, side *send, side *recv,
                             ost_args *args)
{
    const ost_rule *rule = &ost_rules[call->method];
    args->send.counts_name = "counts";
    args->recv.counts_name = rule->send.parted ? "out_counts" : "counts";
    if ((rule->send.parted && open_side(send, call->counts, "counts") < 0) ||
        (rule->recv.parted && open_side(recv, rule->send.parted ? call->out_counts : call->counts,
                                        args->recv.counts_name) < 0))
        return -1;
    if (!send->list && !send->counts && !recv->list && !recv->counts)
        return 0;
    if (check_length(send->list, "tensor", args->size) < 0 ||
        check_length(recv->list, "out", args->size) < 0 ||
        check_length(send->counts, "counts", args->size) < 0 ||
        check_length(recv->counts, args->recv.counts_name, args->size) < 0 ||
        make_room(work, send, recv, args) < 0)
        return -1;
    for (int32_t i = 0; i < args->size; i++)
        if ((send->counts && ost_py_integer(PyTuple_GET_ITEM(send->counts, i), "a count",
                                            &args->send.counts[i]) < 0) ||
            (recv->counts && ost_py_integer(PyTuple_GET_ITEM(recv->counts, i), "a count",
                                            &args->recv.counts[i]) < 0))
            return -1;
    return 0;
}

static int borrow_side(ost_py_work *work, ost_kind method, const side *given, PyObject *stream,
                       ost_buffer *buffer)
{
    if (!given->tensor)
        return 0;
    buffer->tensors = &work->tensors[work->held];
    buffer->is_list = given->list != NULL;
    buffer->length = length_of(given->list, 1);
    for (size_t i = 0; i < buffer->length; i++, work->held++) {
        PyObject *tensor =
            given->list ? PyTuple_GET_ITEM(given->list, (Py_ssize_t)i) : given->tensor;
        if (ost_py_view_borrow(tensor, stream, &work->tensors[work->held],
                               &work->holds[work->held]) < 0) {
            ost_py_group_explain(work->group, method, ost_buffer_name(buffer, i).text);
            return -1;
        }
    }
    return 0;
}

static int validate(ost_py_work *work, const ost_args *args)
{
    ost_error error;
    const ost_status status = ost_validate(args, &work->request.op, &error);
    if (status == OST_OK)
        return 0;
    const char *why = NULL;
    if (args->recv.tensors && strstr(error.message, " is read-only")) {
        const ost_py_hold *outputs = &work->holds[args->recv.tensors - work->tensors];
        for (size_t i = 0; i < args->recv.length && !why; i++)
            why = ost_py_view_why_readonly(&outputs[i]);
    }
    if (why)
        ost_error_append(&error, "; %s", why);
    return ost_py_check(status, &error);
}

static int borrow_and_validate(ost_py_work *work, const ost_py_call *call, PyObject *stream)
{
    const ost_rule *rule = &ost_rules[call->method];
    const ost_comm *comm = work->request.comm;
    const ost_job *job = comm->job;
    ost_args args = {.method = call->method,
                     .compared_on_cpu = job->peers && (job->settings.check || !job->oob),
                     .compared_on_device = job->peers && job->settings.check_before_launch,
                     .size = comm->members.size,
                     .position = comm->position,
                     .send.name = "tensor",
                     .recv.name = call->out ? "out" : "tensor"};
    side send = {0}, recv = {0};
    int result = read_scalars(call, &args);
    /* With a root out of range no rank can tell its role, so leave the error to the validator. */
    if (result == 0 && args.root >= 0 && args.root < args.size) {
        if (ost_takes_part(rule->send, args.position, args.root))
            send.tensor = call->tensor;
        if (ost_takes_part(rule->recv, args.position, args.root))
            recv.tensor = call->out ? call->out : call->tensor;
        if (rule->send.parted || rule->recv.parted)
            result = open_parted_sides(work, call, &send, &recv, &args);
    }
    if (result < 0)
        ost_py_group_explain(work->group, call->method, NULL);
    else
        result = borrow_side(work, call->method, &send, stream, &args.send);
    if (result == 0 && send.tensor && recv.tensor && !call->out)
        args.recv = args.send;
    else if (result == 0)
        result = borrow_side(work, call->method, &recv, stream, &args.recv);
    if (ost_py_fake_tensor_hook && result == 0)
        result = ost_py_find_fake_tensors(send.tensor, recv.tensor, &work->request.is_fake);
    Py_XDECREF(send.list);
    Py_XDECREF(send.counts);
    Py_XDECREF(recv.list);
    Py_XDECREF(recv.counts);
    if (result == 0 && (result = validate(work, &args)) < 0)
        ost_py_group_explain(work->group, call->method, NULL);
    return result;
}

int ost_py_work_current_stream(const ost_py_work *work, void **stream)
{
    if (work->exchange)
        return work->exchange->current_stream(OST_DL_CUDA, work->request.op.device, stream) ? -1
                                                                                            : 0;
    bool found = false;
    *stream = NULL;
    for (size_t i = 0; i < work->held; i++) {
        if (i > 0 && work->holds[i].exchange &&
            work->holds[i].exchange == work->holds[i - 1].exchange)
            continue;
        void *own;
        const int named = ost_py_view_stream(&work->holds[i], work->request.op.device, &own);
        if (named < 0)
            return -1;
        if (named && found && !ost_cuda_is_same_stream(own, *stream)) {
            PyErr_Format(PyExc_ValueError,
                         "the tensors are in use on different CUDA streams, %p and %p; order one "
                         "after the other and pass it as stream=",
                         *stream, own);
            return -1;
        }
        *stream = named ? own : *stream;
        found |= named;
    }
    return 0;
}

static int open_to_any_source(ost_op *op)
{
    if (op->device == OST_CPU && op->size > 1) {
        op->root = OST_ANY_SOURCE;
        return 0;
    }
    PyErr_SetString(PyExc_ValueError,
                    op->device != OST_CPU
                        ? "a CUDA tensor cannot be received from any source, as NCCL must know the "
                          "sender; name the peer"
                        : "a receive from any source needs a group with another member");
    return -1;
}

/* `stream` is the one that the caller named, as an int, or NULL. */
static int route(ost_py_work *work, PyObject *stream)
{
    ost_request *request = &work->request;
    const ost_job_settings *settings = &request->comm->job->settings;
    work->on_named_stream = stream != NULL;
    if (request->op.device == OST_CPU) {
        if (!(request->backend = settings->cpu_backend))
            return request->op.kind == OST_CONNECT ? 0 : ost_py_stage(work);
        if (stream)
            PyErr_SetString(PyExc_ValueError,
                            "stream is for CUDA tensors, but these are CPU tensors");
        return stream ? -1 : 0;
    }
    request->backend = settings->device_backend;
    if (ost_py_device_prepare(request->comm, &request->op) < 0)
        return -1;
    if (stream) {
        request->stream = PyLong_AsVoidPtr(stream);
        return PyErr_Occurred() ? -1 : 0;
    }
    if (ost_py_work_current_stream(work, &request->stream) < 0)
        return -1;
    if (work->held > 0 && work->holds[0].exchange && (work->extra || request->op.redop == OST_AVG))
        work->scratch = ost_py_scratch_borrow(request, work->holds[0].exchange);
    return 0;
}

ost_py_work *ost_py_work_new(ost_py_group *group, const ost_py_call *call)
{
    ost_py_work_reclaim();
    ost_py_sites_trim();
    PyObject *stream = NULL;
    if (ost_py_given(call->stream) &&
        !(stream = ost_py_call_helper("orthostrat._interop.tensors", "stream_handle", "(O)",
                                      call->stream)))
        return NULL;
    if (stream == Py_None) /* under `orthostrat check`, where the CPU stands in for GPUs */
        Py_CLEAR(stream);
    ost_comm *comm = ost_py_group_comm(group, call->method);
    ost_py_work *work = comm ? allocate(group, comm) : NULL;
    int result = work ? borrow_and_validate(work, call, stream) : -1;
    if (result == 0 && ((call->from_any && open_to_any_source(&work->request.op) < 0) ||
                        route(work, stream) < 0)) {
        ost_py_group_explain(group, call->method, NULL);
        result = -1;
    }
    Py_XDECREF(stream);
    if (result == 0)
        return work;
    if (work)
        destroy(work);
    return NULL;
}
