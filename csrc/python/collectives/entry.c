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

PyObject *ost_py_run(PyObject *group, const ost_py_call *call)
{
    if (ost_py_batch_is_open() && !ost_rules[call->method].pairwise)
        return PyErr_Format(
            PyExc_ValueError,
            "%s cannot be called inside batch(), which collects only sends and receives",
            ost_rules[call->method].name);
    ost_py_work *work = ost_py_work_new((ost_py_group *)group, call);
    return work ? start(&work, 1, call->sync_op) : NULL;
}

PyObject *ost_py_run_p2p(const ost_py_p2p_op *ops, size_t count, PyObject *sync_op,
                         PyObject *stream)
{
    ost_py_work *works[OST_PY_MAX_P2P_OPS] = {0};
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
