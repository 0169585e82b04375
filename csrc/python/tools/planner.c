/* What orthostrat._planner calls. Its classes hand over their fields as dicts. */
#include "python/tools/planner_fields.h"

#include "planner/estimate.h"
#include "planner/search.h"
#include "python/errors.h"

static int read_model(PyObject *dict, ost_model *model)
{
    ost_error error;
    *model = (ost_model){0};
    if (ost_py_read_fields(dict, ost_py_model_fields, false, model) < 0)
        return -1;
    return ost_py_check(ost_model_settle(model, &error), &error);
}

static int read_problem(PyObject *dict, ost_problem *problem)
{
    *problem = (ost_problem){0};
    if (read_model(dict, &problem->model) < 0 ||
        ost_py_read_fields(dict, ost_py_device_fields, false, &problem->device) < 0 ||
        ost_py_read_fields(dict, ost_py_constants_fields, false, &problem->constants) < 0 ||
        ost_py_read_fields(dict, ost_py_cluster_fields, false, &problem->cluster) < 0)
        return -1;
    return ost_py_read_fields(dict, ost_py_job_fields, false, problem);
}

static PyObject *settle_model(PyObject *Py_UNUSED(module), PyObject *dict)
{
    ost_model model;
    return read_model(dict, &model) < 0 ? NULL : ost_py_write_fields(ost_py_model_fields, &model);
}

#define SETTLE(part)                                                              \
    static PyObject *settle_##part(PyObject *Py_UNUSED(module), PyObject *dict)   \
    {                                                                             \
        ost_##part record = {0};                                                  \
        if (ost_py_read_fields(dict, ost_py_##part##_fields, false, &record) < 0) \
            return NULL;                                                          \
        return ost_py_write_fields(ost_py_##part##_fields, &record);              \
    }
SETTLE(device)
SETTLE(constants)
SETTLE(cluster)

static PyObject *count_parameters(PyObject *Py_UNUSED(module), PyObject *dict)
{
    ost_model model;
    return read_model(dict, &model) < 0 ? NULL : PyLong_FromDouble(ost_model_parameters(&model));
}

static PyObject *write_time(const ost_time *time)
{
#define TIME_FORMAT(name) "sd"
#define TIME_ITEM(name) , #name, time->name
    return Py_BuildValue("{" OST_TIME_USES(TIME_FORMAT) "}" OST_TIME_USES(TIME_ITEM));
}

static PyObject *write_memory(const ost_memory *memory)
{
#define MEMORY_FORMAT(name) "sN"
#define MEMORY_ITEM(name) , #name, PyLong_FromDouble(round(memory->name))
    return Py_BuildValue("{" OST_MEMORY_USES(MEMORY_FORMAT) "}" OST_MEMORY_USES(MEMORY_ITEM));
}

static int add_fields(PyObject *dict, const ost_py_field *fields, const void *record)
{
    PyObject *more = dict ? ost_py_write_fields(fields, record) : NULL;
    const int result = more ? PyDict_Update(dict, more) : -1;
    Py_XDECREF(more);
    return result;
}

/* The fields of a Plan. */
static PyObject *describe(const ost_problem *problem, const ost_choice *choice, ost_cut *cut)
{
    ost_estimate found;
    ost_error error;
    if (ost_py_check(ost_estimate_of(problem, choice, cut, &found, &error), &error) < 0)
        return NULL;
    PyObject *fields = Py_BuildValue(
        "{sN si sd sd sN sN sN sN sN s{sN sN sN}}", "stage_layers",
        ost_py_int_tuple(cut->layers, cut->stages), "micro_batches",
        ost_choice_micro_batches(problem, choice), "step_seconds", found.step_seconds,
        "utilisation", found.utilisation, "memory_bytes",
        PyLong_FromDouble(ceil(found.memory_bytes)), "capacity_bytes",
        PyLong_FromDouble(ost_problem_capacity(problem)), "fits", PyBool_FromLong(found.fits),
        "breakdown", write_time(&found.time), "memory_breakdown", write_memory(&found.memory),
        "crosses_hosts", "pp", PyBool_FromLong(found.crosses_hosts[OST_PP]), "dp",
        PyBool_FromLong(found.crosses_hosts[OST_DP]), "mp",
        PyBool_FromLong(found.crosses_hosts[OST_MP]));
    if (add_fields(fields, ost_py_choice_fields, choice) < 0 ||
        add_fields(fields, ost_py_job_fields, problem) < 0)
        Py_CLEAR(fields);
    return fields;
}

static PyObject *estimate(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dict, *stage_layers;
    ost_problem problem;
    ost_choice choice;
    ost_cut cut;
    if (!PyArg_ParseTuple(args, "OO", &dict, &stage_layers) || read_problem(dict, &problem) < 0 ||
        ost_py_read_fields(dict, ost_py_choice_fields, false, &choice) < 0 ||
        ost_py_read_cut(stage_layers, &cut) < 0)
        return NULL;
    if (choice.sharding == OST_SHARD_ALL_OF_DP)
        choice.sharding = choice.dp;
    return describe(&problem, &choice, &cut);
}

typedef struct {
    ost_listener base;
    const ost_problem *problem;
    PyObject *plans;
} collector;

static ost_status collect(ost_listener *listener, ost_tuned *tuned, ost_error *error)
{
    const collector *self = (collector *)listener;
    PyObject *plan = describe(self->problem, &tuned->choice, &tuned->cut);
    const bool is_kept = plan && PyList_Append(self->plans, plan) == 0;
    Py_XDECREF(plan);
    /* The exception that is set takes the place of this error. */
    return is_kept && PyErr_CheckSignals() == 0 ? OST_OK : ost_fail_memory(error);
}

static PyObject *search(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dict;
    int is_greedy, cuts_unevenly;
    ost_problem problem;
    ost_tuner tuner = {.problem = &problem, .fixed = OST_ALL_FREE};
    if (!PyArg_ParseTuple(args, "Opp", &dict, &is_greedy, &cuts_unevenly) ||
        read_problem(dict, &problem) < 0 ||
        ost_py_read_fields(dict, ost_py_choice_fields, true, &tuner.fixed) < 0)
        return NULL;
    tuner.cuts_unevenly = cuts_unevenly;
    collector found = {.base.hear = collect, .problem = &problem, .plans = PyList_New(0)};
    if (!found.plans)
        return NULL;
    ost_error error;
    const ost_status status =
        (is_greedy ? ost_search_greedily : ost_search_exactly)(&tuner, &found.base, &error);
    if (ost_py_check(status, &error) < 0)
        Py_CLEAR(found.plans);
    return found.plans;
}

static PyMethodDef functions[] = {
    {"_settle_model", settle_model, METH_O, NULL},
    {"_settle_device", settle_device, METH_O, NULL},
    {"_settle_constants", settle_constants, METH_O, NULL},
    {"_settle_cluster", settle_cluster, METH_O, NULL},
    {"_count_parameters", count_parameters, METH_O, NULL},
    {"_estimate", estimate, METH_VARARGS, NULL},
    {"_search", search, METH_VARARGS, NULL},
    {0},
};

int ost_py_add_planner(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
