/* The entry of every collective, send and receive. */
#include "python/collectives/entry.h"

#include "python/args.h"
#include "python/collectives/batch.h"
#include "python/collectives/dispatch.h"
#include "python/collectives/task.h"
#include "python/errors.h"

static int pin_lasting_work(ost_py_work *const *works, size_t count, bool outlasts_call)
{
    for (size_t i = 0; i < count; i++)
        for (size_t k = 0; (outlasts_call || works[i]->on_named_stream) && k < works[i]->held;
             k++) {
            ost_py_hold *hold = &works[i]->holds[k];
            if ((ost_py_work_blocks_host(works[i]) ? ost_py_view_pin_memory(hold)
                                                   : ost_py_view_pin(hold)) < 0)
                return -1;
        }
    return 0;
}

/* Takes over the references to the work. */
static PyObject *start(ost_py_work *const *works, size_t count, PyObject *sync_op)
{
    const int sync = ost_py_flag(sync_op, true);
    PyObject *result = sync < 0 ? NULL : sync ? Py_NewRef(Py_None) : ost_py_task_new(works, count);
    const bool collecting = ost_py_batch_is_open();
    if (result && (pin_lasting_work(works, count, !sync || collecting) < 0 ||
                   (collecting ? ost_py_batch_add(works, count, sync)
                               : ost_py_dispatch(works, count, sync)) < 0))
        Py_CLEAR(result);
    ost_py_work_release_all(works, count);
    return result;
}

/* For a call that has just been refused. torch's PREMUL_SUM holds its factor as one element's bytes
 * if NCCL can apply it. Returns those, or NULL with the refusal still set. */
static PyObject *find_factor(PyObject *op)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *factor = PyObject_GetAttrString(op, "nccl_scalar");
    if (factor && !PyBytes_Check(factor))
        Py_CLEAR(factor);
    PyErr_Restore(type, value, traceback);
    if (factor)
        PyErr_Clear();
    return factor;
}

static bool set_factor(ost_op *op, PyObject *factor)
{
    const size_t bytes = (size_t)PyBytes_GET_SIZE(factor);
    op->premultiplied = op->device != OST_CPU && op->size > 1 && bytes == op->dtype.size &&
                        bytes <= sizeof op->factor;
    if (op->premultiplied)
        memcpy(op->factor, PyBytes_AS_STRING(factor), bytes);
    return op->premultiplied;
}

static PyObject *run_premultiplied(PyObject *group, const ost_py_call *call)
{
    PyObject *factor = call->op ? find_factor(call->op) : NULL;
    if (!factor)
        return NULL;
    ost_py_call sum = *call;
    sum.op = NULL;
    ost_py_work *work = ost_py_work_new((ost_py_group *)group, &sum);
    const bool is_refused = work && !set_factor(&work->request.op, factor);
    Py_DECREF(factor);
    if (!is_refused)
        return work ? start(&work, 1, call->sync_op) : NULL;
    ost_py_work_release(work);
    return PyErr_Format(PyExc_ValueError, "only NCCL can premultiply");
}

PyObject *ost_py_run(PyObject *group, const ost_py_call *call)
{
    if (ost_py_batch_is_open() && !ost_rules[call->method].pairwise &&
        !ost_py_batch_takes_collectives())
        return PyErr_Format(
            PyExc_ValueError,
            "%s cannot be called inside batch(), which collects only sends and receives",
            ost_rules[call->method].name);
    ost_py_work *work = ost_py_work_new((ost_py_group *)group, call);
    return work ? start(&work, 1, call->sync_op) : run_premultiplied(group, call);
}

/* `works` has room for all. */
static PyObject *run_p2p(const ost_py_p2p_op *ops, ost_py_work **works, size_t count,
                         PyObject *sync_op, PyObject *stream)
{
    for (size_t i = 0; i < count; i++) {
        const ost_py_call call = {.method = ops[i].sends ? OST_SEND : OST_RECV,
                                  .tensor = ops[i].tensor,
                                  .root = PyLong_FromLong(ops[i].peer),
                                  .stream = stream};
        works[i] = call.root ? ost_py_work_new((ost_py_group *)ops[i].group, &call) : NULL;
        Py_XDECREF(call.root);
        if (!works[i]) {
            ost_py_work_release_all(works, i);
            return NULL;
        }
    }
    return start(works, count, sync_op);
}

PyObject *ost_py_run_p2p(const ost_py_p2p_op *ops, size_t count, PyObject *sync_op,
                         PyObject *stream)
{
    ost_py_work *few[4] = {0};
    ost_py_work **works = count <= OST_LENGTH(few) ? few : calloc(count, sizeof(ost_py_work *));
    PyObject *result = works ? run_p2p(ops, works, count, sync_op, stream) : PyErr_NoMemory();
    if (works != few)
        free(works);
    return result;
}
