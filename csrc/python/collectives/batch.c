/* The batch type, and each thread's list of collected work. */
#include "python/collectives/batch.h"

#include "python/collectives/dispatch.h"

/* What a thread has collected. Nested `with` blocks share it, and the outermost posts it. */
typedef struct {
    ost_py_work **works;
    size_t count, capacity;
    size_t depth;
    bool takes_collectives;
    bool waits; /* a call in it was synchronous, or a block in it promised to wait */
} collection;

static _Thread_local collection collected;
size_t ost_py_open_batches;

typedef struct {
    PyObject_HEAD
    const collection *entered_in; /* the entering thread's, or NULL */
    size_t first;                 /* where this block's work begins in the collection */
} batch;

bool ost_py_batch_is_open_in_thread(void)
{
    return collected.depth > 0;
}

bool ost_py_batch_takes_collectives(void)
{
    return collected.takes_collectives;
}

/* The core launches them as one unit, which it does only on a device. */
static int check_collective(ost_py_work *work)
{
    ost_request *request = &work->request;
    if (ost_rules[request->op.kind].pairwise || ost_py_work_blocks_host(work) ||
        (collected.count > 0 && collected.works[0]->request.comm != request->comm)) {
        PyErr_SetString(PyExc_ValueError,
                        "coalesced calls must all be collectives of one group, on CUDA tensors");
        return -1;
    }
    request->op.coalesced = collected.count > 0;
    return 0;
}

int ost_py_batch_add(ost_py_work *const *works, size_t count, bool sync)
{
    for (size_t i = 0; collected.takes_collectives && i < count; i++)
        if (check_collective(works[i]) < 0)
            return -1;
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
    ost_py_work_set_sites(works, count);
    for (size_t i = 0; i < count; i++) {
        works[i]->references++;
        collected.works[collected.count++] = works[i];
    }
    collected.waits |= sync;
    return 0;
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
    ost_py_open_batches++;
    Py_RETURN_NONE;
}

/* For adapters: opens a batch that collects collectives instead. */
static PyObject *enter_for_collectives(PyObject *self, PyObject *Py_UNUSED(none))
{
    if (collected.depth > 0)
        return PyErr_Format(PyExc_ValueError,
                            "collectives cannot be called inside batch(), which collects only "
                            "sends and receives");
    PyObject *result = enter(self, NULL);
    collected.takes_collectives = result != NULL;
    return result;
}

static PyObject *end_block(batch *self, bool raised, bool sync)
{
    if (self->entered_in != &collected || collected.depth == 0)
        return PyErr_Format(PyExc_RuntimeError, "this batch was not opened in this thread");
    self->entered_in = NULL;
    ost_py_open_batches--;
    /* A block that raised posts nothing of its own. */
    while (raised && collected.count > self->first)
        ost_py_work_release(collected.works[--collected.count]);
    collected.waits |= sync;
    if (--collected.depth > 0)
        Py_RETURN_NONE;
    const collection whole = collected;
    collected = (collection){0};
    const int result = ost_py_dispatch(whole.works, whole.count, whole.waits);
    ost_py_work_release_all(whole.works, whole.count);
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

/* For adapters: ends the block without waiting, provided that every call in it returned a Task. */
static PyObject *leave_running(PyObject *self, PyObject *Py_UNUSED(none))
{
    return end_block((batch *)self, false, false);
}

static PyMethodDef methods[] = {
    {"_leave_running", leave_running, METH_NOARGS, NULL},
    {"_enter_for_collectives", enter_for_collectives, METH_NOARGS, NULL},
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", leave, METH_VARARGS, NULL},
    {0}};

int ost_py_add_batch(PyObject *module)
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
