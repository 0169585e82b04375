/* _Transfers: one rank's plan for a Reshard, and the rounds that run it.
 *
 * A round is one all-to-all between two scratch buffers. So the ranks need only one communicator,
 * and make the same calls in the same order, which cannot deadlock on any backend. */
#include "python/module.h"

#include "device/copies.h"
#include "device/streams.h"
#include "python/collectives/entry.h"
#include "python/errors.h"
#include "python/tensor/buffer.h"
#include "python/tensor/copy.h"
#include "python/tools/reshard_args.h"

/* Signals are handled after each round, and after this much of what a rank keeps. */
enum { KEPT_BYTES_AT_ONCE = 32 << 20 };

typedef struct {
    PyObject_HEAD
    ost_reshard_plan plan;
    size_t rounds;
    ost_py_buffer *scratch[2]; /* for what is sent and what is received; NULL without rounds */
    ost_py_buffer *on_host;    /* these two are for checkpoint/reshard/copy.h */
    ost_py_buffer *on_device;  /* NULL unless this rank has a device */
} transfers;

static PyObject *make(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    int rank;
    PyObject *families;
    if (!PyArg_ParseTuple(args, "iO!", &rank, &PyList_Type, &families))
        return NULL;
    transfers *self = (transfers *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->plan.rank = rank;
    int result = 0;
    for (Py_ssize_t i = 0; result == 0 && i < PyList_GET_SIZE(families); i++)
        result = ost_py_reshard_add_family(&self->plan, PyList_GET_ITEM(families, i));
    ost_error error;
    if (result < 0 || ost_py_check(ost_reshard_plan_finish(&self->plan, &error), &error) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void dealloc(PyObject *object)
{
    transfers *self = (transfers *)object;
    ost_reshard_plan_free(&self->plan);
    Py_XDECREF(self->scratch[OST_SENT]);
    Py_XDECREF(self->scratch[OST_RECEIVED]);
    Py_XDECREF(self->on_host);
    Py_XDECREF(self->on_device);
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

static PyObject *count_rounds(PyObject *self, PyObject *is_on_device)
{
    return PyLong_FromSize_t(
        ost_reshard_count_rounds(&((transfers *)self)->plan, is_on_device == Py_True));
}

static ost_py_buffer *new_halves(const transfers *self, int32_t device, size_t most)
{
    const size_t needed = (self->plan.longest + 1) * sizeof(double);
    return ost_py_buffer_new(device, OST_UINT8, 2 * Py_MIN(needed, most));
}

static PyObject *allocate(PyObject *object, PyObject *args)
{
    transfers *self = (transfers *)object;
    int device, is_on_device;
    if (!PyArg_ParseTuple(args, "nip", &self->rounds, &device, &is_on_device) ||
        (self->plan.casts && ost_py_prepare_conversions(device) < 0) ||
        !(self->on_host = new_halves(self, OST_CPU, OST_HOST_HALF_BYTES)) ||
        (device != OST_CPU && !(self->on_device = new_halves(self, device, OST_DEVICE_HALF_BYTES))))
        return NULL;
    for (int direction = OST_SENT; self->rounds && direction <= OST_RECEIVED; direction++) {
        const size_t bytes =
            ost_traffic_round_bytes(&self->plan.traffic[direction], 0, self->rounds);
        self->scratch[direction] =
            ost_py_buffer_new(is_on_device ? device : OST_CPU, OST_UINT8, bytes);
        if (!self->scratch[direction])
            return NULL;
    }
    Py_RETURN_NONE;
}

/* One run. All that it does on its device goes on one stream. */
typedef struct {
    const transfers *self;
    ost_reshard_tensors tensors;
    ost_py_group *group;
    int32_t device;
    void *stream;
} run;

static ost_copy_buffer halves_of(const ost_py_buffer *buffer)
{
    return buffer ? (ost_copy_buffer){buffer->device, buffer->data, (size_t)buffer->count / 2}
                  : (ost_copy_buffer){.device = OST_CPU};
}

/* Free the run's tensors even after a failure. */
static int begin(run *work, PyObject *object, PyObject *sources, PyObject *targets)
{
    const transfers *self = (transfers *)object;
    *work = (run){.self = self,
                  .tensors = {.plan = &self->plan,
                              .buffers = {halves_of(self->on_host), halves_of(self->on_device)}},
                  .device = halves_of(self->on_device).device};
    return ost_py_reshard_read_tensors(sources, OST_SOURCE, &work->tensors) < 0
               ? -1
               : ost_py_reshard_read_tensors(targets, OST_TARGET, &work->tensors);
}

/* Takes the stream of the first tensor on the device, and orders it after those of the others. */
static ost_status choose_stream(run *work, ost_error *error)
{
    const void *latest = NULL;
    bool is_chosen = false;
    for (int side = 0; side < OST_SIDES; side++)
        for (size_t i = 0; i < work->tensors.counts[side]; i++) {
            ost_local_tensor *tensor = &work->tensors.tensors[side][i];
            if (tensor->device == OST_CPU || tensor->device != work->device)
                continue;
            if (!is_chosen || tensor->stream != latest) {
                if (ost_cuda_may_be_capturing(work->device, tensor->stream))
                    return ost_fail(error, OST_ERR_VALUE, "a CUDA graph cannot capture a Reshard");
                work->stream = is_chosen ? work->stream : tensor->stream;
                OST_TRY(ost_cuda_order_streams(work->device, tensor->stream, work->stream, error));
            }
            is_chosen = true;
            latest = tensor->stream;
            tensor->stream = work->stream;
        }
    return OST_OK;
}

static PyObject *check(PyObject *self, PyObject *args)
{
    PyObject *sources, *targets;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &sources, &PyTuple_Type, &targets))
        return NULL;
    run work;
    ost_overlap overlap;
    ost_error error;
    const bool is_checked =
        begin(&work, self, sources, targets) == 0 &&
        ost_py_check(choose_stream(&work, &error), &error) == 0 &&
        ost_py_check(ost_reshard_find_overlap(&work.tensors, &overlap, &error), &error) == 0;
    ost_py_reshard_free_tensors(&work.tensors);
    if (!is_checked)
        return NULL;
    if (!overlap.is_found)
        Py_RETURN_NONE;
    return Py_BuildValue("nin", (Py_ssize_t)overlap.target, (int)overlap.other_side,
                         (Py_ssize_t)overlap.other);
}

static int copy_round(const run *work, ost_direction direction, size_t round, size_t rounds)
{
    if (work->self->plan.traffic[direction].bytes == 0)
        return 0;
    const ost_py_buffer *scratch = direction == OST_KEPT ? NULL : work->self->scratch[direction];
    const ost_round_buffer buffer =
        scratch ? (ost_round_buffer){scratch->data, scratch->device, work->stream}
                : (ost_round_buffer){0};
    ost_error error;
    PyThreadState *saved = PyEval_SaveThread();
    const ost_status status =
        ost_reshard_copy_round(&work->tensors, direction, round, rounds, buffer, &error);
    PyEval_RestoreThread(saved);
    return ost_py_check(status, &error) < 0 ? -1 : PyErr_CheckSignals();
}

/* Sets one side's buffer and counts for the all-to-all. The members are in ascending order, as the
 * flows are. */
static int describe_side(const run *work, ost_direction direction, size_t round, PyObject **buffer,
                         PyObject **counts)
{
    const ost_traffic *traffic = &work->self->plan.traffic[direction];
    const ost_ranks *members = &work->group->comm->members;
    const size_t rounds = work->self->rounds;
    if (!(*counts = PyTuple_New(members->size)))
        return -1;
    size_t next = 0;
    for (int32_t i = 0; i < members->size; i++) {
        const bool is_peer =
            next < traffic->flow_count && traffic->flows[next].peer == ost_ranks_at(members, i);
        PyObject *count = PyLong_FromSize_t(
            is_peer ? ost_flow_slice(&traffic->flows[next++], round, rounds).padded : 0);
        if (!count)
            return -1;
        PyTuple_SET_ITEM(*counts, i, count);
    }
    ost_py_buffer *scratch = work->self->scratch[direction];
    if (scratch->device != OST_CPU && ost_py_buffer_use_on(scratch, work->stream) < 0)
        return -1;
    *buffer =
        ost_py_buffer_view(scratch, OST_UINT8, 0, ost_traffic_round_bytes(traffic, round, rounds));
    return *buffer ? 0 : -1;
}

static int call_method(PyObject *object, const char *name)
{
    PyObject *result = PyObject_CallMethod(object, name, NULL);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* On a device, only the last round is waited for. Its failure stands for that of any other. */
static int exchange(const run *work, size_t round)
{
    const bool awaits_device =
        work->self->scratch[OST_SENT]->device != OST_CPU && round + 1 == work->self->rounds;
    ost_py_call call = {.method = OST_ALL_TO_ALL, .sync_op = awaits_device ? Py_False : NULL};
    PyObject *task =
        describe_side(work, OST_SENT, round, &call.tensor, &call.counts) == 0 &&
                describe_side(work, OST_RECEIVED, round, &call.out, &call.out_counts) == 0
            ? ost_py_run((PyObject *)work->group, &call)
            : NULL;
    const bool is_done = task && (!awaits_device || (call_method(task, "wait") == 0 &&
                                                     call_method(task, "synchronize") == 0));
    Py_XDECREF(task);
    Py_XDECREF(call.tensor);
    Py_XDECREF(call.counts);
    Py_XDECREF(call.out);
    Py_XDECREF(call.out_counts);
    return is_done ? 0 : -1;
}

static int run_rounds(const run *work)
{
    const size_t steps = work->self->plan.traffic[OST_KEPT].bytes / KEPT_BYTES_AT_ONCE + 1;
    for (size_t step = 0; step < steps; step++)
        if (copy_round(work, OST_KEPT, step, steps) < 0)
            return -1;
    const size_t rounds = work->self->rounds;
    for (size_t round = 0; round < rounds; round++)
        if (copy_round(work, OST_SENT, round, rounds) < 0 || exchange(work, round) < 0 ||
            copy_round(work, OST_RECEIVED, round, rounds) < 0)
            return -1;
    return 0;
}

/* After a failure too, no queued copy may outlive the tensors. Aborting frees the stream, and tells
 * the peers. */
static int finish(const run *work, int result)
{
    PyObject *failure = ost_py_take_exception();
    if (failure && work->self->rounds && call_method((PyObject *)work->group, "_abort") < 0)
        PyErr_Clear();
    ost_error error;
    ost_status status = OST_OK;
    if (work->device != OST_CPU) {
        PyThreadState *saved = PyEval_SaveThread();
        status = ost_cuda_await_copies(work->device, work->stream, &error);
        PyEval_RestoreThread(saved);
    }
    ost_py_restore_exception(failure);
    return result < 0 ? -1 : ost_py_check(status, &error);
}

static PyObject *run_all(PyObject *self, PyObject *args)
{
    PyObject *sources, *targets, *group;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyTuple_Type, &sources, &PyTuple_Type, &targets, &group))
        return NULL;
    if (((transfers *)self)->rounds && !ost_py_is_group(group))
        return PyErr_Format(PyExc_TypeError, "a plan with rounds needs a Group");
    run work;
    ost_error error;
    int result = begin(&work, self, sources, targets);
    work.group = (ost_py_group *)group;
    if (result == 0)
        result = ost_py_check(choose_stream(&work, &error), &error) < 0 ? -1 : run_rounds(&work);
    result = finish(&work, result);
    ost_py_reshard_free_tensors(&work.tensors);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *get_bytes(PyObject *self, void *direction)
{
    return PyLong_FromSize_t(((transfers *)self)->plan.traffic[(size_t)direction].bytes);
}

static PyMethodDef methods[] = {
    {"count_rounds", count_rounds, METH_O,
     "count_rounds($self, is_on_device, /)\n--\n\nThe fewest rounds that this rank can do with."},
    {"allocate", allocate, METH_VARARGS,
     "allocate($self, rounds, device, is_on_device, /)\n--\n\n"
     "Make the scratch memory. Call it once, before check and run."},
    {"check", check, METH_VARARGS,
     "check($self, sources, targets, /)\n--\n\n"
     "None, or a target that overlaps another tensor, with that one's side and number."},
    {"run", run_all, METH_VARARGS,
     "run($self, sources, targets, group, /)\n--\n\nFill the targets, and wait for that."},
    {0},
};

static PyGetSetDef attributes[] = {
    {"sent_bytes", get_bytes, NULL, NULL, (void *)OST_SENT},
    {"received_bytes", get_bytes, NULL, NULL, (void *)OST_RECEIVED},
    {0},
};

int ost_py_add_reshard(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc, "_Transfers(rank, families, /)\n--\n\nWhat one rank does in a Reshard."},
        {Py_tp_new, make},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, attributes},
        {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat._core._Transfers",
                        .basicsize = sizeof(transfers),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
                        .slots = slots};
    return ost_py_add_type(module, &spec, NULL) ? 0 : -1;
}
