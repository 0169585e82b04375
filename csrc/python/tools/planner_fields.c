/* The names and legal ranges of the planner's inputs. */
#include "python/tools/planner_fields.h"

#include "python/args.h"

#define FIELD(type, field, ...) {.name = #field, .offset = offsetof(type, field), __VA_ARGS__}
#define FROM_1_TO(highest) .kind = OST_PY_COUNT, .least = 1, .most = (highest)
#define FROM_0_TO(highest) .kind = OST_PY_COUNT, .most = (highest)
#define SIZE FROM_1_TO(OST_PLAN_MAX_SIZE)
#define RATE .kind = OST_PY_NUMBER, .least = 1e-3, .most = 1e6
#define SHARE .kind = OST_PY_NUMBER, .least = 1e-3, .most = 1
#define DELAY .kind = OST_PY_NUMBER, .least = 0, .most = 1

const ost_py_field ost_py_model_fields[] = {
    FIELD(ost_model, layers, FROM_1_TO(OST_PLAN_MAX_LAYERS)),
    FIELD(ost_model, hidden, FROM_1_TO(OST_PLAN_MAX_SIZE / 4.0)),
    FIELD(ost_model, heads, FROM_1_TO(OST_PLAN_MAX_HEADS)),
    FIELD(ost_model, seq_len, SIZE),
    FIELD(ost_model, vocab, SIZE),
    FIELD(ost_model, kv_heads, FROM_1_TO(OST_PLAN_MAX_HEADS), .is_optional = true),
    FIELD(ost_model, head_dim, SIZE, .is_optional = true),
    FIELD(ost_model, ffn_hidden, SIZE, .is_optional = true),
    FIELD(ost_model, window, FROM_0_TO(OST_PLAN_MAX_SIZE)),
    FIELD(ost_model, full_layers, FROM_0_TO(OST_PLAN_MAX_LAYERS)),
    FIELD(ost_model, positions, FROM_0_TO(OST_PLAN_MAX_SIZE)),
    FIELD(ost_model, experts, FROM_0_TO(OST_PLAN_MAX_EXPERTS)),
    FIELD(ost_model, experts_per_token, FROM_0_TO(OST_PLAN_MAX_EXPERTS)),
    FIELD(ost_model, expert_hidden, FROM_0_TO(OST_PLAN_MAX_SIZE)),
    FIELD(ost_model, shared_hidden, FROM_0_TO(OST_PLAN_MAX_SIZE)),
    FIELD(ost_model, dense_layers, FROM_0_TO(OST_PLAN_MAX_LAYERS)),
    FIELD(ost_model, later_dense_layers, FROM_0_TO(OST_PLAN_MAX_LAYERS)),
    FIELD(ost_model, kv_rank, FROM_0_TO(OST_PLAN_MAX_SIZE)),
    FIELD(ost_model, q_rank, FROM_0_TO(OST_PLAN_MAX_SIZE)),
    FIELD(ost_model, rope_dim, FROM_0_TO(OST_PLAN_MAX_SIZE)),
    FIELD(ost_model, value_dim, FROM_0_TO(OST_PLAN_MAX_SIZE)),
    FIELD(ost_model, mtp_layers, FROM_0_TO(OST_PLAN_MAX_LAYERS)),
    FIELD(ost_model, chunked, .kind = OST_PY_FLAG),
    FIELD(ost_model, gated, .kind = OST_PY_FLAG),
    FIELD(ost_model, biases, .kind = OST_PY_FLAG),
    FIELD(ost_model, dropout, .kind = OST_PY_FLAG),
    FIELD(ost_model, tied_embeddings, .kind = OST_PY_FLAG),
    FIELD(ost_model, flash_attention, .kind = OST_PY_FLAG),
    {0},
};

const ost_py_field ost_py_device_fields[] = {
    FIELD(ost_device, tflops, RATE),
    FIELD(ost_device, memory_gib, RATE),
    FIELD(ost_device, memory_gb_per_s, RATE),
    FIELD(ost_device, link_gb_per_s, RATE),
    FIELD(ost_device, sustained, SHARE),
    FIELD(ost_device, fp8_tflops, .kind = OST_PY_NUMBER, .most = 1e6),
    {0},
};

const ost_py_field ost_py_constants_fields[] = {
    FIELD(ost_constants, matmul_efficiency, SHARE),
    FIELD(ost_constants, unaligned_efficiency, SHARE),
    FIELD(ost_constants, attention_efficiency, SHARE),
    FIELD(ost_constants, memory_efficiency, SHARE),
    FIELD(ost_constants, fp8_efficiency, SHARE),
    FIELD(ost_constants, link_efficiency, SHARE),
    FIELD(ost_constants, network_efficiency, SHARE),
    FIELD(ost_constants, overlap_efficiency, SHARE),
    FIELD(ost_constants, matmul_seconds, DELAY),
    FIELD(ost_constants, launch_seconds, DELAY),
    FIELD(ost_constants, routing_seconds, DELAY),
    FIELD(ost_constants, collective_seconds, DELAY),
    FIELD(ost_constants, link_hop_seconds, DELAY),
    FIELD(ost_constants, network_hop_seconds, DELAY),
    FIELD(ost_constants, usable_memory, SHARE),
    FIELD(ost_constants, kernel_speed, .kind = OST_PY_NUMBER, .least = 1e-3, .most = 1e3),
    {0},
};

const ost_py_field ost_py_cluster_fields[] = {
    FIELD(ost_cluster, devices, FROM_1_TO(OST_PLAN_MAX_DEVICES)),
    FIELD(ost_cluster, per_host, FROM_1_TO(OST_PLAN_MAX_PER_HOST)),
    FIELD(ost_cluster, network_gbps, RATE, .is_optional = true),
    {0},
};

const ost_py_field ost_py_job_fields[] = {
    FIELD(ost_problem, global_batch, SIZE),
    FIELD(ost_problem, precision, .kind = OST_PY_WORD, .words = {"bf16", "fp8"}),
    FIELD(ost_problem, imbalance, .kind = OST_PY_NUMBER, .least = 1, .most = 100),
    FIELD(ost_problem, fused, .kind = OST_PY_FLAG),
    FIELD(ost_problem, overlap, .kind = OST_PY_FLAG),
    FIELD(ost_problem, overlap_gradients, .kind = OST_PY_FLAG),
    FIELD(ost_problem, gradient_fp32_sync, .kind = OST_PY_FLAG),
    {0},
};

const ost_py_field ost_py_config_fields[] = {
    FIELD(ost_config, dp, FROM_1_TO(OST_PLAN_MAX_DEVICES)),
    FIELD(ost_config, mp, FROM_1_TO(OST_PLAN_MAX_DEVICES)),
    FIELD(ost_config, pp, FROM_1_TO(OST_PLAN_MAX_DEVICES)),
    FIELD(ost_config, cp, FROM_1_TO(OST_PLAN_MAX_DEVICES)),
    FIELD(ost_config, ep, FROM_1_TO(OST_PLAN_MAX_DEVICES)),
    FIELD(ost_config, etp, FROM_1_TO(OST_PLAN_MAX_DEVICES)),
    FIELD(ost_config, order, .kind = OST_PY_ORDER),
    FIELD(ost_config, micro_batch, SIZE),
    FIELD(ost_config, recompute, .kind = OST_PY_WORD, .words = {"none", "selective", "full"}),
    FIELD(ost_config, interleave, FROM_1_TO(OST_PLAN_MAX_LAYERS)),
    FIELD(ost_config, sequence_parallel, .kind = OST_PY_FLAG_AS_COUNT),
    FIELD(ost_config, sharding, .kind = OST_PY_SHARD_COUNT, .least = 1,
          .most = OST_PLAN_MAX_DEVICES),
    FIELD(ost_config, sharding_stage, FROM_1_TO(OST_SHARD_WEIGHTS)),
    {0},
};

const ost_py_field ost_py_tuner_fields[] = {
    FIELD(ost_tuner, allows_uneven, .kind = OST_PY_FLAG),
    FIELD(ost_tuner, headroom, .kind = OST_PY_NUMBER, .most = 0.9),
    {0},
};

const ost_py_field ost_py_framework_fields[] = {
    FIELD(ost_problem, framework, .kind = OST_PY_WORD, .words = {NULL, "megatron", "torchtitan"},
          .is_optional = true),
    {0},
};

static const char *const AXES[] = {[OST_PP] = "pp", [OST_DP] = "dp", [OST_MP] = "mp"};

static int refuse_range(const ost_py_field *field, PyObject *value)
{
    char range[64] = "";
    ost_text_append(range, sizeof range, "%sfrom %.10g to %.10g",
                    field->kind == OST_PY_SHARD_COUNT ? "-1 or " : "", field->least, field->most);
    PyErr_Format(PyExc_ValueError, "%s must be %s, not %.40S", field->name, range, value);
    return -1;
}

static int read_count(const ost_py_field *field, PyObject *value, int32_t *count)
{
    int64_t read;
    if (ost_py_integer(value, field->name, &read) < 0)
        return -1;
    const bool is_all = field->kind == OST_PY_SHARD_COUNT && read == OST_SHARD_ALL_OF_DP;
    if (!is_all && (read < (int64_t)field->least || read > (int64_t)field->most))
        return refuse_range(field, value);
    *count = (int32_t)read;
    return 0;
}

static int read_number(const ost_py_field *field, PyObject *value, double *number)
{
    if (PyBool_Check(value) || !PyNumber_Check(value) || PyComplex_Check(value)) {
        PyErr_Format(PyExc_TypeError, "%s must be a number, not %s", field->name,
                     Py_TYPE(value)->tp_name);
        return -1;
    }
    *number = PyFloat_AsDouble(value);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_OverflowError))
        return -1;
    PyErr_Clear();
    return *number >= field->least && *number <= field->most ? 0 : refuse_range(field, value);
}

static int read_flag(const ost_py_field *field, PyObject *value)
{
    if (PyBool_Check(value))
        return value == Py_True;
    PyErr_Format(PyExc_TypeError, "%s must be True or False, not %.40R", field->name, value);
    return -1;
}

static bool is_word(PyObject *value, const char *word)
{
    return PyUnicode_Check(value) && PyUnicode_CompareWithASCIIString(value, word) == 0;
}

static int read_word(const ost_py_field *field, PyObject *value)
{
    char choices[64] = "";
    for (size_t k = 0; k < OST_LENGTH(field->words); k++) {
        if (!field->words[k])
            continue;
        if (is_word(value, field->words[k]))
            return (int)k;
        const bool is_last = k + 1 == OST_LENGTH(field->words) || !field->words[k + 1];
        ost_text_append(choices, sizeof choices, "%s'%s'",
                        !*choices ? ""
                        : is_last ? " or "
                                  : ", ",
                        field->words[k]);
    }
    PyErr_Format(PyExc_ValueError, "%s must be %s, not %.40R", field->name, choices, value);
    return -1;
}

static int read_order(PyObject *value)
{
    const bool has_three = (PyTuple_Check(value) || PyList_Check(value)) &&
                           PySequence_Fast_GET_SIZE(value) == OST_PLAN_AXES;
    for (int order = 0; has_three && order < OST_PLAN_ORDERS; order++) {
        int same = 0;
        for (int k = 0; k < OST_PLAN_AXES; k++)
            same += is_word(PySequence_Fast_GET_ITEM(value, k), AXES[ost_plan_orders[order][k]]);
        if (same == OST_PLAN_AXES)
            return order;
    }
    PyErr_Format(PyExc_ValueError,
                 "order must list 'pp', 'dp' and 'mp', each once and the slowest first, not %.60R",
                 value);
    return -1;
}

static int read_field(const ost_py_field *field, PyObject *value, void *place)
{
    if (field->kind == OST_PY_COUNT || field->kind == OST_PY_SHARD_COUNT)
        return read_count(field, value, place);
    if (field->kind == OST_PY_NUMBER)
        return read_number(field, value, place);
    const int index = field->kind == OST_PY_ORDER  ? read_order(value)
                      : field->kind == OST_PY_WORD ? read_word(field, value)
                                                   : read_flag(field, value);
    if (field->kind == OST_PY_FLAG)
        *(bool *)place = index > 0;
    else
        *(int32_t *)place = index;
    return index < 0 ? -1 : 0;
}

int ost_py_read_fields(PyObject *dict, const ost_py_field *fields, bool all_optional, void *record)
{
    for (const ost_py_field *field = fields; field->name; field++) {
        PyObject *value = PyMapping_GetItemString(dict, field->name);
        if (!value)
            return -1;
        const bool is_left = value == Py_None && (all_optional || field->is_optional);
        const int result = is_left ? 0 : read_field(field, value, (char *)record + field->offset);
        Py_DECREF(value);
        if (result < 0)
            return -1;
    }
    return 0;
}

static PyObject *write_field(const ost_py_field *field, const void *place)
{
    if (field->kind == OST_PY_NUMBER)
        return PyFloat_FromDouble(*(const double *)place);
    if (field->kind == OST_PY_FLAG)
        return PyBool_FromLong(*(const bool *)place);
    const int32_t value = *(const int32_t *)place;
    if (field->kind == OST_PY_WORD)
        return PyUnicode_FromString(field->words[value]);
    if (field->kind != OST_PY_ORDER)
        return field->kind == OST_PY_FLAG_AS_COUNT ? PyBool_FromLong(value)
                                                   : PyLong_FromLong(value);
    const ost_plan_axis *axes = ost_plan_orders[value];
    return Py_BuildValue("(sss)", AXES[axes[0]], AXES[axes[1]], AXES[axes[2]]);
}

PyObject *ost_py_write_fields(const ost_py_field *fields, const void *record)
{
    PyObject *dict = PyDict_New();
    for (const ost_py_field *field = fields; dict && field->name; field++) {
        PyObject *value = write_field(field, (const char *)record + field->offset);
        if (!value || PyDict_SetItemString(dict, field->name, value) < 0)
            Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    return dict;
}

int ost_py_read_partition(PyObject *stage_layers, ost_partition *partition)
{
    static const ost_py_field entry = {"an entry of stage_layers", FROM_1_TO(OST_PLAN_MAX_LAYERS)};
    partition->stages = 0;
    if (stage_layers == Py_None)
        return 0;
    const Py_ssize_t count = PySequence_Check(stage_layers) ? PySequence_Size(stage_layers) : 0;
    if (count < 0)
        return -1;
    if (count == 0 || count > OST_PLAN_MAX_LAYERS) {
        PyErr_Format(PyExc_ValueError, "stage_layers must list the layers of 1 to %d stages",
                     OST_PLAN_MAX_LAYERS);
        return -1;
    }
    for (; partition->stages < count; partition->stages++) {
        PyObject *value = PySequence_GetItem(stage_layers, partition->stages);
        const int result =
            value ? read_count(&entry, value, &partition->layers[partition->stages]) : -1;
        Py_XDECREF(value);
        if (result < 0)
            return -1;
    }
    return 0;
}
