/* The Task type: waiting for asynchronous work, and polling it. */
#include "python/collectives/task.h"

#include "base/clock.h"
#include "comm/launch.h"
#include "device/device.h"
#include "python/args.h"
#include "python/collectives/observer.h"
#include "python/errors.h"
#include "python/gil.h"
#include "python/job/job.h"

typedef struct {
    PyObject_VAR_HEAD
    ost_request *requests[]; /* each is the start of a work; CPU requests come first */
} task;

static PyTypeObject *task_type;

static ost_py_work *work_at(const task *self, size_t index)
{
    return (ost_py_work *)self->requests[index];
}

static size_t length_of(const task *self)
{
    return (size_t)self->ob_base.ob_size;
}

static size_t count_on_host(const task *self)
{
    size_t count = 0;
    while (count < length_of(self) && ost_py_work_blocks_host(work_at(self, count)))
        count++;
    return count;
}

PyObject *ost_py_task_new(ost_py_work *const *works, size_t count)
{
    task *self = PyObject_NewVar(task, task_type, (Py_ssize_t)count);
    if (!self)
        return NULL;
    size_t front = 0, back = count;
    for (size_t i = 0; i < count; i++) {
        works[i]->references++;
        self->requests[ost_py_work_blocks_host(works[i]) ? front++ : --back] = &works[i]->request;
    }
    return (PyObject *)self;
}

int ost_py_task_await(PyObject **pending)
{
    PyObject *done = *pending ? PyObject_CallMethod(*pending, "wait", NULL) : NULL;
    Py_XDECREF(done);
    if (done)
        Py_CLEAR(*pending);
    return *pending ? -1 : 0;
}

static void dealloc(PyObject *object)
{
    task *self = (task *)object;
    for (size_t i = 0; i < length_of(self); i++)
        ost_py_work_release(work_at(self, i));
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

static bool is_posted(const task *self)
{
    for (size_t i = 0; i < length_of(self); i++)
        if (!self->requests[i]->first_lane)
            return false;
    return true;
}

/* A task that the program keeps should not keep the tensors of finished work. Captured work is
 * never finished in that sense, and its tensors must still tell `wait` the current stream. */
static void drop_finished_tensors(const task *self)
{
    for (size_t i = 0; i < length_of(self); i++)
        if (!(self->requests[i]->state & (OST_HELD_BY_QUEUE | OST_HELD_BY_BACKEND)) &&
            !self->requests[i]->captured)
            ost_py_work_drop_tensors(work_at(self, i));
}

static ost_status await_requests(const task *self, size_t count, int64_t limit, ost_error *error)
{
    ost_py_waiter waiter = ost_py_waiter_begin();
    const ost_status status = ost_wait(self->requests, count, limit, &waiter.base, error);
    ost_py_waiter_end(&waiter);
    drop_finished_tensors(self);
    return status;
}

static int block_on(const task *self, size_t count, int64_t limit)
{
    if (!is_posted(self)) {
        PyErr_SetString(ost_py_BackendError, "this transfer has not been posted: its batch is "
                                             "still open, or ended in an exception");
        return -1;
    }
    const bool is_observed = ost_py_observer != NULL;
    if (is_observed && ost_py_observe_wait(self->requests, count) < 0)
        return -1;
    ost_error error;
    const int result = ost_py_check(await_requests(self, count, limit, &error), &error);
    return is_observed ? ost_py_observe_return(result) : result;
}

static int order_current_stream(ost_py_work *work)
{
    ost_request *request = &work->request;
    void *stream = request->stream;
    if (!work->on_named_stream && (work->held > 0 || work->exchange) &&
        ost_py_work_current_stream(work, &stream) < 0)
        return -1;
    ost_error error;
    if (ost_py_check(ost_order_after(request, stream, &error), &error) < 0)
        return -1;
    /* The call is now part of the stream that it was made on, as a synchronous one is. */
    if (work->held > 0 && !request->captured && ost_cuda_is_same_stream(stream, request->stream) &&
        ost_py_work_follows_allocator(work)) {
        work->exchange = work->holds[0].exchange;
        ost_py_work_drop_tensors(work);
    }
    return 0;
}

/* A captured request counts as finished at once. A program that learns so may use its result
 * without `wait`, so its stream must follow it. Other threads leave the capture alone. */
static void join_captured(const task *self)
{
    for (size_t i = 0; i < length_of(self); i++) {
        ost_request *request = self->requests[i];
        if (request->captured && pthread_equal(request->capturer, pthread_self()) &&
            ost_order_after(request, request->stream, &(ost_error){0}) != OST_OK)
            return; /* the group has failed, or the capture has, and either is reported */
    }
}

static PyObject *wait(PyObject *object, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    static ost_py_signature signature = {.function = "wait", .names = {"timeout"}, .positional = 1};
    PyObject *given[OST_PY_MAX_PARAMETERS];
    if (ost_py_parse(&signature, args, nargs, kwnames, given) < 0)
        return NULL;
    int64_t limit = OST_FOREVER;
    if (ost_py_given(given[0]) && ost_py_read_timeout(given[0], &limit) < 0)
        return NULL;
    const task *self = (task *)object;
    const size_t on_host = count_on_host(self);
    if (block_on(self, on_host, limit) < 0)
        return NULL;
    for (size_t i = on_host; i < length_of(self); i++)
        if (order_current_stream(work_at(self, i)) < 0)
            return NULL;
    Py_RETURN_TRUE;
}

static PyObject *synchronize(PyObject *object, PyObject *Py_UNUSED(none))
{
    const task *self = (task *)object;
    join_captured(self);
    return block_on(self, length_of(self), OST_FOREVER) < 0 ? NULL : Py_NewRef(Py_None);
}

static const ost_request *find_failed(const task *self)
{
    for (size_t i = 0; i < length_of(self); i++)
        if (ost_request_has_failed(self->requests[i]))
            return self->requests[i];
    return NULL;
}

/* Whether all its requests have finished, or one has failed. */
static bool has_ended(const task *self)
{
    if (!is_posted(self))
        return false;
    join_captured(self);
    bool all_over = true;
    for (size_t i = 0; i < length_of(self); i++)
        all_over &= ost_test(self->requests[i]);
    drop_finished_tensors(self);
    return all_over || find_failed(self);
}

static PyObject *is_completed(PyObject *object, PyObject *Py_UNUSED(none))
{
    const task *self = (task *)object;
    if (!has_ended(self))
        Py_RETURN_FALSE;
    /* It returns at once, and shows the observer that the program knows of the end. */
    if (ost_py_observer && block_on(self, length_of(self), OST_FOREVER) < 0)
        return NULL;
    const ost_request *failed = find_failed(self);
    ost_error error;
    if (failed && ost_py_check(ost_outcome(failed, &error), &error) < 0)
        return NULL;
    Py_RETURN_TRUE;
}

/* The next two are for adapters that do not pass an error on, so it must not count as raised. */

/* None while the task is pending, and then whether it has succeeded. */
static PyObject *poll_outcome(PyObject *object, PyObject *Py_UNUSED(none))
{
    const task *self = (task *)object;
    if (!has_ended(self))
        Py_RETURN_NONE;
    return PyBool_FromLong(!find_failed(self));
}

static PyObject *await_end(PyObject *object, PyObject *timeout)
{
    const task *self = (task *)object;
    int64_t limit = OST_FOREVER;
    if (timeout != Py_None && ost_py_read_timeout(timeout, &limit) < 0)
        return NULL;
    if (!is_posted(self))
        Py_RETURN_NONE;
    const bool is_observed = ost_py_observer != NULL;
    if (is_observed && ost_py_observe_wait(self->requests, count_on_host(self)) < 0)
        return NULL;
    await_requests(self, count_on_host(self), limit, &(ost_error){0});
    const int result = PyErr_Occurred() ? -1 : 0;
    return (is_observed ? ost_py_observe_return(result) : result) < 0 ? NULL : Py_NewRef(Py_None);
}

/* The position of the member that a receive has received from, or None until it has succeeded. */
static PyObject *source(PyObject *object, PyObject *Py_UNUSED(none))
{
    const task *self = (task *)object;
    if (length_of(self) != 1 || self->requests[0]->op.kind != OST_RECV)
        return PyErr_Format(PyExc_ValueError, "only the task of one receive has a source");
    if (!has_ended(self) || find_failed(self))
        Py_RETURN_NONE;
    return PyLong_FromLong(self->requests[0]->op.root);
}

static PyMethodDef methods[] = {
    {"_source", source, METH_NOARGS, NULL},
    {"_poll", poll_outcome, METH_NOARGS, NULL},
    {"_await_end", await_end, METH_O, NULL},
    {"wait", OST_PY_METHOD(wait), METH_FASTCALL | METH_KEYWORDS,
     "wait($self, /, timeout=None)\n--\n\n"
     "Wait for CPU tensors; for CUDA tensors, make the current stream wait. Returns True.\n"
     "Reaching the timeout fails the group, as any timeout does."},
    {"synchronize", synchronize, METH_NOARGS,
     "synchronize($self, /)\n--\n\nBlock until the operation has finished, on a GPU too."},
    {"is_completed", is_completed, METH_NOARGS,
     "is_completed($self, /)\n--\n\nWhether the operation has finished. Raises if it has failed."},
    {0},
};

int ost_py_add_task(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc,
         "An operation under way. It goes on, and keeps its tensors alive, even if dropped."},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat.Task",
                        .basicsize = sizeof(task),
                        .itemsize = sizeof(ost_request *),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                        .slots = slots};
    return (task_type = ost_py_add_type(module, &spec, NULL)) ? 0 : -1;
}
