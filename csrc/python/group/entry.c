#include "python/group/entry.h"

#include "python/args.h"
#include "python/errors.h"
#include "python/group/dispatch.h"
#include "python/group/task.h"

/* What a thread has collected. Nested `with` blocks share it, and the outermost posts it. */
typedef struct {
    ost_py_work **works;
    size_t count, capacity;
    size_t depth;
    bool waits; /* a call in it was synchronous, or a block in it promised to wait */
} collection;

static _Thread_local collection collected;
/* Spares the common case a look-up of thread-local storage. */
static size_t open_batches;

typedef struct {
    PyObject_HEAD
    const collection *entered_in; /* the entering thread's, or NULL */
    size_t first;                 /* where this block's transfers begin */
} batch;

static bool is_collecting(void)
{
    return open_batches > 0 && collected.depth > 0;
}

static int collect(ost_py_work *const *works, size_t count)
{
    if (collected.count + count > collected.capacity) {
        const size_t capacity = 2 * (collected.count + count);
        ost_py_work **grown = PyMem_Realloc(collected.works, capacity * sizeof(ost_py_work *));
        if (!grown) {
            PyErr_NoMemory();
            return -1;
        }
        collected.works = grown;
        collected.capacity = capacity;
    }
    for (size_t i = 0; i < count; i++) {
        works[i]->references++;
        collected.works[collected.count++] = works[i];
    }
    return 0;
}

static void release_all(ost_py_work *const *works, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ost_py_work_release(works[i]);
}

static int pin_lasting_work(ost_py_work *const *works, size_t count, bool outlasts_call)
{
    for (size_t i = 0; i < count; i++)
        for (size_t k = 0; (outlasts_call || works[i]->on_named_stream) && k < works[i]->held; k++)
            if (ost_py_view_pin(&works[i]->holds[k]) < 0)
                return -1;
    return 0;
}

/* Takes over the references to the work. */
static PyObject *start(ost_py_work *const *works, size_t count, PyObject *sync_op)
{
    const int sync = ost_py_flag(sync_op, true);
    PyObject *result = sync < 0 ? NULL : sync ? Py_NewRef(Py_None) : ost_py_task_new(works, count);
    const bool collecting = is_collecting();
    if (result && (pin_lasting_work(works, count, !sync || collecting) < 0 ||
                   (collecting ? collect(works, count) : ost_py_dispatch(works, count, sync)) < 0))
        Py_CLEAR(result);
    if (result && collecting && sync)
        collected.waits = true;
    release_all(works, count);
    return result;
}

PyObject *ost_py_run(PyObject *group, const ost_py_call *call)
{
    if (is_collecting() && !ost_rules[call->method].pairwise)
        return PyErr_Format(
            PyExc_ValueError,
            "%s cannot be called inside batch(), which collects only sends and receives",
            ost_rules[call->method].name);
    ost_py_work *work = ost_py_work_new((ost_py_group *)group, call);
    return work ? start(&work, 1, call->sync_op) : NULL;
}

PyObject *ost_py_exchange(const ost_py_transfer *transfers, size_t count, PyObject *sync_op,
                          PyObject *stream)
{
    ost_py_work *works[OST_PY_MAX_TRANSFERS] = {0};
    for (size_t i = 0; i < count; i++) {
        const ost_py_call call = {.method = transfers[i].sends ? OST_SEND : OST_RECV,
                                  .tensor = transfers[i].tensor,
                                  .root = PyLong_FromLong(transfers[i].peer),
                                  .stream = stream};
        works[i] = call.root ? ost_py_work_new((ost_py_group *)transfers[i].group, &call) : NULL;
        Py_XDECREF(call.root);
        if (!works[i]) {
            release_all(works, i);
            return NULL;
        }
    }
    return start(works, count, sync_op);
}

static PyObject *enter(PyObject *object, PyObject *Py_UNUSED(none))
{
    batch *self = (batch *)object;
    if (self->entered_in)
        return PyErr_Format(PyExc_RuntimeError,
                            "this batch is open already; call batch() for another");
    self->entered_in = &collected;
    self->first = collected.count;
    collected.depth++;
    open_batches++;
    Py_RETURN_NONE;
}

static PyObject *end_block(batch *self, bool raised, bool sync)
{
    if (self->entered_in != &collected || collected.depth == 0)
        return PyErr_Format(PyExc_RuntimeError, "this batch was not opened in this thread");
    self->entered_in = NULL;
    open_batches--;
    /* A block that raised posts nothing of its own. */
    while (raised && collected.count > self->first)
        ost_py_work_release(collected.works[--collected.count]);
    collected.waits |= sync;
    if (--collected.depth > 0)
        Py_RETURN_NONE;
    const collection whole = collected;
    collected = (collection){0};
    const int result = ost_py_dispatch(whole.works, whole.count, whole.waits);
    release_all(whole.works, whole.count);
    PyMem_Free(whole.works);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *leave(PyObject *self, PyObject *args)
{
    PyObject *raised, *value, *traceback;
    if (!PyArg_UnpackTuple(args, "__exit__", 3, 3, &raised, &value, &traceback))
        return NULL;
    return end_block((batch *)self, raised != Py_None, true);
}

/* For adapters: ends the block without waiting, provided that all its transfers have tasks. */
static PyObject *leave_running(PyObject *self, PyObject *Py_UNUSED(none))
{
    return end_block((batch *)self, false, false);
}

static PyMethodDef methods[] = {{"_leave_running", leave_running, METH_NOARGS, NULL},
                                {"__enter__", enter, METH_NOARGS, NULL},
                                {"__exit__", leave, METH_VARARGS, NULL},
                                {0}};

int ost_py_add_transfers(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc, "batch()\n--\n\n"
                    "Collects this thread's sends and receives, on any groups, then posts them\n"
                    "together and waits for them. A block that raises sends nothing."},
        {Py_tp_methods, methods},
        {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat.batch",
                        .basicsize = sizeof(batch),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
                        .slots = slots};
    return ost_py_add_type(module, &spec, NULL) ? 0 : -1;
}
