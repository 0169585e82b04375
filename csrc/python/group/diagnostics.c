/* Diagnostics for the program: a group's statistics, the live ranks, regrouping and the flight
 * record. */
#include "python/group/group.h"

#include "base/clock.h"
#include "comm/lifecycle.h"
#include "comm/recorder.h"
#include "comm/unhandled.h"
#include "python/args.h"
#include "python/errors.h"
#include "python/job/job.h"
#include "record/record_file.h"

static double seconds(const ost_tick_scale *scale, int64_t ticks)
{
    return (double)ost_ticks_to_duration(scale, ticks) / (double)OST_SECOND;
}

static PyObject *list_waits(const ost_comm *comm, const ost_tick_scale *scale,
                            const int64_t *waited_for)
{
    PyObject *waits = PyDict_New();
    for (int32_t member = 0; waits && comm->peers && member < comm->members.size; member++) {
        const int32_t rank = ost_ranks_at(&comm->members, member);
        if (member == comm->position || !ost_peers_record(comm->peers, rank))
            continue;
        PyObject *item = Py_BuildValue("(id)", rank, seconds(scale, waited_for[member]));
        if (!item ||
            PyDict_SetItem(waits, PyTuple_GET_ITEM(item, 0), PyTuple_GET_ITEM(item, 1)) < 0)
            Py_CLEAR(waits);
        Py_XDECREF(item);
    }
    return waits;
}

PyObject *ost_py_group_stats(PyObject *self, PyObject *Py_UNUSED(none))
{
    ost_comm *comm = ((ost_py_group *)self)->comm;
    ost_error error;
    if (ost_job_is_inherited(comm->job)) {
        ost_py_check(ost_job_fail_stopped(comm->job, &error), &error);
        return NULL;
    }
    const size_t members = comm->peers ? (size_t)comm->members.size : 0;
    int64_t *waited_for = PyMem_Calloc(members, sizeof *waited_for);
    if (!waited_for)
        return PyErr_NoMemory();
    ost_comm_retain(comm);
    ost_comm_lock(comm);
    const ost_totals totals = comm->totals;
    if (totals.waited_for)
        memcpy(waited_for, totals.waited_for, members * sizeof *waited_for);
    ost_comm_unlock(comm);
    const ost_tick_scale scale = ost_record_scale(comm->job->record);
    PyObject *waits = list_waits(comm, &scale, waited_for);
    ost_comm_release(comm);
    PyMem_Free(waited_for);
    return waits ? ost_py_call_helper("orthostrat._watch", "GroupStats", "(KKdN)",
                                      (unsigned long long)totals.calls,
                                      (unsigned long long)totals.bytes,
                                      seconds(&scale, totals.time), waits)
                 : NULL;
}

static ost_job *running_job(void)
{
    ost_job *job = ost_py_job_bootstrapped();
    ost_error error;
    return job && ost_py_check(ost_job_check(job, &error), &error) == 0 ? job : NULL;
}

static PyObject *live_ranks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    ost_job *job = running_job();
    PyObject *ranks = job ? PyList_New(0) : NULL;
    for (int32_t rank = 0; ranks && rank < job->settings.size; rank++) {
        if ((job->peers && ost_peers_state(job->peers, rank) > OST_PEER_ALIVE) ||
            (job->oob && ost_oob_peer_has_left(job->oob, rank)))
            continue;
        PyObject *number = PyLong_FromLong(rank);
        if (!number || PyList_Append(ranks, number) < 0)
            Py_CLEAR(ranks);
        Py_XDECREF(number);
    }
    return ranks;
}

static PyObject *fail_groups(PyObject *Py_UNUSED(module), PyObject *lost)
{
    ost_job *job = running_job();
    ost_ranks ranks;
    if (!job || ost_py_ranks_from(lost, &ranks) < 0)
        return NULL;
    ost_error cause;
    ost_error_set(&cause, OST_ERR_PEER_LOST, "rank %d is regrouping%s", job->settings.rank,
                  ranks.size ? " without " : "");
    for (int32_t i = 0; i < ranks.size; i++)
        ost_error_blame(&cause, ost_ranks_at(&ranks, i));
    if (ranks.size)
        ost_error_append_culprits(&cause);
    ost_ranks_free(&ranks);
    ost_seqlock_write(&job->record->regrouping, &cause);
    job->record->regrouping_began = ost_now();
    ost_job_retain(job);
    PyThreadState *saved = PyEval_SaveThread();
    ost_comms_fail(job, &cause);
    PyEval_RestoreThread(saved);
    ost_job_release(job);
    /* A program that regroups already knows of the failures. */
    ost_unhandled_clear(false);
    Py_RETURN_NONE;
}

static PyObject *end_regrouping(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    ost_job *job = running_job();
    if (!job)
        return NULL;
    job->record->regrouping_ended = ost_now();
    Py_RETURN_NONE;
}

static PyObject *start_recorder(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *folder;
    ost_job *job = PyArg_ParseTuple(args, "y", &folder) ? running_job() : NULL;
    ost_error error;
    if (!job || ost_py_check(ost_recorder_start(job, folder, &error), &error) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *write_record(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *folder;
    ost_job *job = PyArg_ParseTuple(args, "y", &folder) ? running_job() : NULL;
    if (!job)
        return NULL;
    char path[PATH_MAX];
    ost_job_retain(job);
    PyThreadState *saved = PyEval_SaveThread();
    ost_stack_await(&job->record->stack);
    const bool is_written = ost_record_write(job->record, folder, "request", path);
    PyEval_RestoreThread(saved);
    PyObject *result = is_written ? PyUnicode_DecodeFSDefault(path)
                                  : PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
    ost_job_release(job);
    return result;
}

static PyMethodDef functions[] = {
    {"live_ranks", live_ranks, METH_NOARGS,
     "live_ranks()\n--\n\nThe job's ranks that are not known to have died or left. Nothing is "
     "sent,\n"
     "so a death on another host does not show."},
    {"_fail_groups", fail_groups, METH_O, NULL},
    {"_end_regrouping", end_regrouping, METH_NOARGS, NULL},
    {"_start_recorder", start_recorder, METH_VARARGS, NULL},
    {"_write_record", write_record, METH_VARARGS, NULL},
    {0},
};

int ost_py_add_diagnostics(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
