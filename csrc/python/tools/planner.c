/* The planner's functions for orthostrat._planner, whose classes pass their fields as dicts. */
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
    return ost_py_check(ost_model_resolve(model, &error), &error);
}

static int read_problem(PyObject *dict, ost_problem *problem)
{
    *problem = (ost_problem){0};
    if (read_model(dict, &problem->model) < 0 ||
        ost_py_read_fields(dict, ost_py_device_fields, false, &problem->device) < 0 ||
        ost_py_read_fields(dict, ost_py_constants_fields, false, &problem->constants) < 0 ||
        ost_py_read_fields(dict, ost_py_cluster_fields, false, &problem->cluster) < 0 ||
        ost_py_read_fields(dict, ost_py_framework_fields, false, problem) < 0 ||
        ost_py_read_fields(dict, ost_py_job_fields, false, problem) < 0)
        return -1;
    if (problem->precision != OST_PRECISION_FP8 || problem->device.fp8_tflops > 0)
        return 0;
    PyErr_SetString(PyExc_ValueError,
                    "precision 'fp8' needs a device with 8-bit arithmetic, but fp8_tflops is 0");
    return -1;
}

static PyObject *resolve_model(PyObject *Py_UNUSED(module), PyObject *dict)
{
    ost_model model;
    return read_model(dict, &model) < 0 ? NULL : ost_py_write_fields(ost_py_model_fields, &model);
}

#define RESOLVE(kind)                                                             \
    static PyObject *resolve_##kind(PyObject *Py_UNUSED(module), PyObject *dict)  \
    {                                                                             \
        ost_##kind record = {0};                                                  \
        if (ost_py_read_fields(dict, ost_py_##kind##_fields, false, &record) < 0) \
            return NULL;                                                          \
        return ost_py_write_fields(ost_py_##kind##_fields, &record);              \
    }
RESOLVE(device)
RESOLVE(constants)
RESOLVE(cluster)

static PyObject *count_parameters(PyObject *Py_UNUSED(module), PyObject *dict)
{
    ost_model model;
    if (read_model(dict, &model) < 0)
        return NULL;
    return Py_BuildValue("(NN)", PyLong_FromDouble(ost_model_parameters(&model, model.experts)),
                         PyLong_FromDouble(ost_model_parameters(&model, model.experts_per_token)));
}

static PyObject *write_time(const ost_time *time)
{
#define TIME_FORMAT(name) "sd"
#define TIME_ITEM(name) , #name, time->name
    return Py_BuildValue("{" OST_TIME_BREAKDOWN(TIME_FORMAT) "}" OST_TIME_BREAKDOWN(TIME_ITEM));
}

static PyObject *write_memory(const ost_memory *memory)
{
#define MEMORY_FORMAT(name) "sN"
#define MEMORY_ITEM(name) , #name, PyLong_FromDouble(round(memory->name))
    return Py_BuildValue(
        "{" OST_MEMORY_BREAKDOWN(MEMORY_FORMAT) "}" OST_MEMORY_BREAKDOWN(MEMORY_ITEM));
}

static PyObject *write_crossings(const ost_comm_cost *comm)
{
#define CROSSING(axis) #axis, PyBool_FromLong(comm->axis.crosses_hosts)
    return Py_BuildValue("{sN sN sN sN sN sN}", CROSSING(pp), CROSSING(dp), CROSSING(cp),
                         CROSSING(mp), CROSSING(ep), CROSSING(etp));
}

static int add_fields(PyObject *dict, const ost_py_field *fields, const void *record)
{
    PyObject *more = dict ? ost_py_write_fields(fields, record) : NULL;
    const int result = more ? PyDict_Update(dict, more) : -1;
    Py_XDECREF(more);
    return result;
}

/* The fields of a Plan. */
static PyObject *describe(const ost_problem *problem, const ost_config *config,
                          ost_partition *partition)
{
    ost_estimate found;
    ost_error error;
    if (ost_py_check(ost_estimate_of(problem, config, partition, &found, &error), &error) < 0)
        return NULL;
    int32_t chunks[OST_PLAN_MAX_CHUNKS];
    ost_partition_chunks(partition, chunks);
    PyObject *fields = Py_BuildValue(
        "{sN sN si sd sd sN sN sN sN sN sN}", "chunk_layers",
        ost_py_int_tuple(chunks, partition->stages * partition->chunks), "stage_layers",
        ost_py_int_tuple(partition->layers, partition->stages), "micro_batches",
        ost_config_micro_batches(problem, config), "step_seconds", found.step_seconds,
        "utilisation", found.utilisation, "memory_bytes",
        PyLong_FromDouble(ceil(found.memory_bytes)), "capacity_bytes",
        PyLong_FromDouble(ost_problem_capacity(problem)), "fits", PyBool_FromLong(found.fits),
        "breakdown", write_time(&found.time), "memory_breakdown", write_memory(&found.memory),
        "crosses_hosts", write_crossings(&found.comm));
    if (add_fields(fields, ost_py_config_fields, config) < 0 ||
        add_fields(fields, ost_py_job_fields, problem) < 0)
        Py_CLEAR(fields);
    return fields;
}

static PyObject *estimate(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dict, *stage_layers;
    ost_problem problem;
    ost_config config;
    ost_partition partition;
    if (!PyArg_ParseTuple(args, "OO", &dict, &stage_layers) || read_problem(dict, &problem) < 0 ||
        ost_py_read_fields(dict, ost_py_config_fields, false, &config) < 0 ||
        ost_py_read_partition(stage_layers, &partition) < 0)
        return NULL;
    /* Degrees whose product is too large are refused before `sharding` is read. */
    if (config.sharding == OST_SHARD_ALL_OF_DP &&
        (int64_t)config.dp * config.cp <= OST_PLAN_MAX_DEVICES)
        config.sharding = ost_config_replicas(&config);
    return describe(&problem, &config, &partition);
}

typedef struct {
    ost_listener base;
    const ost_problem *problem;
    PyObject *plans;
} collector;

static ost_status collect(ost_listener *listener, ost_tuned *tuned, ost_error *error)
{
    const collector *self = (collector *)listener;
    PyObject *plan = tuned ? describe(self->problem, &tuned->config, &tuned->partition) : NULL;
    const bool is_kept = !tuned || (plan && PyList_Append(self->plans, plan) == 0);
    Py_XDECREF(plan);
    /* The exception that is set takes the place of this error. */
    return is_kept && PyErr_CheckSignals() == 0 ? OST_OK : ost_fail_memory(error);
}

static PyObject *search(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dict;
    int is_greedy;
    ost_problem problem;
    ost_tuner tuner = {.problem = &problem, .fixed = OST_ALL_FREE};
    if (!PyArg_ParseTuple(args, "Op", &dict, &is_greedy) || read_problem(dict, &problem) < 0 ||
        ost_py_read_fields(dict, ost_py_tuner_fields, false, &tuner) < 0 ||
        ost_py_read_fields(dict, ost_py_config_fields, true, &tuner.fixed) < 0)
        return NULL;
    collector found = {.base.on_result = collect, .problem = &problem, .plans = PyList_New(0)};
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
    {"_resolve_model", resolve_model, METH_O, NULL},
    {"_resolve_device", resolve_device, METH_O, NULL},
    {"_resolve_constants", resolve_constants, METH_O, NULL},
    {"_resolve_cluster", resolve_cluster, METH_O, NULL},
    {"_count_parameters", count_parameters, METH_O, NULL},
    {"_estimate", estimate, METH_VARARGS, NULL},
    {"_search", search, METH_VARARGS, NULL},
    {0},
};

int ost_py_add_planner(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
