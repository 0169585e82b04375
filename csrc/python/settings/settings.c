/* The table of settings, with each one's name, default and legal values. */
#include "python/settings/settings.h"

#include "python/args.h"

typedef struct rule rule;

struct rule {
    const char *name;
    PyObject *(*read)(const rule *, PyObject *value);
    int64_t initial;      /* of a flag or an integer */
    int64_t least, most;  /* of an integer, or of a list's entries */
    const char *modes[6]; /* the first is the default */
    const char *doc;
};

static PyObject *refuse_type(const rule *setting, const char *wanted, PyObject *value)
{
    return PyErr_Format(PyExc_TypeError, "%s must be %s, not %s", setting->name, wanted,
                        Py_TYPE(value)->tp_name);
}

static PyObject *read_flag(const rule *setting, PyObject *value)
{
    return PyBool_Check(value) ? Py_NewRef(value) : refuse_type(setting, "True or False", value);
}

static PyObject *read_in_range(const rule *setting, const char *what, PyObject *value)
{
    int64_t number;
    if (ost_py_integer(value, what, &number) < 0)
        return NULL;
    if (number < setting->least || number > setting->most)
        return PyErr_Format(PyExc_ValueError, "%s must be from %lld to %lld, not %S", what,
                            (long long)setting->least, (long long)setting->most, value);
    return PyLong_FromLongLong(number);
}

static PyObject *read_integer(const rule *setting, PyObject *value)
{
    return read_in_range(setting, setting->name, value);
}

static PyObject *read_shard_size(const rule *setting, PyObject *value)
{
    int64_t size;
    if (ost_py_integer(value, setting->name, &size) < 0)
        return NULL;
    if (size != -1 && (size < 1 || size > INT32_MAX))
        return PyErr_Format(PyExc_ValueError,
                            "%s must be a positive number of ranks, or -1 for all, not %S",
                            setting->name, value);
    return PyLong_FromLongLong(size);
}

static int find_mode(const rule *setting, PyObject *name)
{
    for (int i = 0; setting->modes[i]; i++)
        if (PyUnicode_CompareWithASCIIString(name, setting->modes[i]) == 0)
            return i;
    return -1;
}

static PyObject *read_mode(const rule *setting, PyObject *value)
{
    if (!PyUnicode_Check(value))
        return refuse_type(setting, "a str", value);
    if (find_mode(setting, value) >= 0)
        return PyUnicode_FromObject(value);
    char modes[128] = "";
    for (size_t i = 0; setting->modes[i]; i++)
        ost_text_append(modes, sizeof modes, "%s%s", i ? ", " : "", setting->modes[i]);
    return PyErr_Format(PyExc_ValueError, "%s must be one of %s, not %R", setting->name, modes,
                        value);
}

static PyObject *read_path(const rule *setting, PyObject *value)
{
    if (!PyUnicode_Check(value) && !PyObject_HasAttrString(value, "__fspath__"))
        return refuse_type(setting, "a str or a path", value);
    PyObject *decoded;
    if (!PyUnicode_FSDecoder(value, &decoded))
        return PyErr_ExceptionMatches(PyExc_ValueError)
                   ? PyErr_Format(PyExc_ValueError, "%s cannot be a file's name: %R", setting->name,
                                  value)
                   : NULL;
    Py_SETREF(decoded, PyUnicode_FromObject(decoded));
    return decoded;
}

static PyObject *read_list(const rule *setting, PyObject *value)
{
    if (!PySequence_Check(value) || PyUnicode_Check(value) || PyBytes_Check(value))
        return refuse_type(setting, "a list of integers", value);
    char what[64];
    snprintf(what, sizeof what, "each entry of %s", setting->name);
    PyObject *entries = PySequence_Tuple(value);
    PyObject *list = entries ? PyTuple_New(PyTuple_GET_SIZE(entries)) : NULL;
    for (Py_ssize_t i = 0; list && i < PyTuple_GET_SIZE(entries); i++) {
        PyObject *entry = read_in_range(setting, what, PyTuple_GET_ITEM(entries, i));
        if (entry)
            PyTuple_SET_ITEM(list, i, entry);
        else
            Py_CLEAR(list);
    }
    Py_XDECREF(entries);
    return list;
}

static long long entry_at(PyObject *list, Py_ssize_t index)
{
    return PyLong_AsLongLong(PyTuple_GET_ITEM(list, index));
}

static PyObject *read_indices(const rule *setting, PyObject *value)
{
    PyObject *list = read_list(setting, value);
    for (Py_ssize_t i = 1; list && i < PyTuple_GET_SIZE(list); i++) {
        if (entry_at(list, i) > entry_at(list, i - 1))
            continue;
        PyErr_Format(PyExc_ValueError, "%s must rise, but %lld follows %lld", setting->name,
                     entry_at(list, i), entry_at(list, i - 1));
        Py_CLEAR(list);
    }
    return list;
}

static PyObject *read_percentages(const rule *setting, PyObject *value)
{
    PyObject *list = read_list(setting, value);
    long long sum = 0;
    for (Py_ssize_t i = 0; list && i < PyTuple_GET_SIZE(list); i++)
        sum += entry_at(list, i);
    if (sum <= 100)
        return list;
    Py_DECREF(list);
    return PyErr_Format(PyExc_ValueError, "%s are percentages, but add up to %lld", setting->name,
                        sum);
}

#define FLAG(value) .read = read_flag, .initial = (value)
#define COUNT .read = read_integer, .initial = 1, .least = 1, .most = INT32_MAX
#define MODES(...) .read = read_mode, .modes = {__VA_ARGS__}

static const rule rules[OST_SETTING_COUNT] = {
    [OST_SETTING_PARALLEL_MODE] = {"parallel_mode",
                                   MODES("stand_alone", "data_parallel", "hybrid_parallel",
                                         "semi_auto_parallel", "auto_parallel"),
                                   .doc = "Which axes build_strategy makes."},
    [OST_SETTING_DEVICE_NUM] = {"device_num", COUNT,
                                .doc = "The number of ranks. Unless it is set, the job says."},
    [OST_SETTING_GLOBAL_RANK] = {"global_rank", read_integer, .most = INT32_MAX - 1,
                                 .doc = "This process's rank. Unless it is set, the job says."},
    [OST_SETTING_PIPELINE_STAGES] = {"pipeline_stages", COUNT,
                                     .doc = "The degree of pp, the slowest axis."},
    [OST_SETTING_SEARCH_MODE] = {"auto_parallel_search_mode",
                                 MODES("dynamic_programming", "recursive_programming"),
                                 .doc = "How auto_parallel searches for a plan."},
    /* In the order of ost_ordering. */
    [OST_SETTING_COMMUNI_PARALLEL_MODE] =
        {"communi_parallel_mode",
         MODES("all_group_parallel", "same_server_group_parallel", "no_group_parallel"),
         .doc = "Which groups' collectives may run at the same time."},
    [OST_SETTING_PARAMETER_BROADCAST] = {"parameter_broadcast", FLAG(false),
                                         .doc = "Whether replicas are made equal at the start."},
    [OST_SETTING_FULL_BATCH] = {"full_batch", FLAG(false),
                                .doc = "Whether every rank takes all rows of a batch."},
    [OST_SETTING_GRADIENTS_MEAN] = {"gradients_mean", FLAG(false),
                                    .doc = "Whether gradients are averaged rather than summed."},
    [OST_SETTING_GRADIENT_FP32_SYNC] = {"gradient_fp32_sync", FLAG(true),
                                        .doc = "Whether 16-bit gradients are reduced in float32."},
    [OST_SETTING_LOSS_REPEATED_MEAN] = {"loss_repeated_mean", FLAG(true),
                                        .doc = "Whether a loss that ranks repeat counts once."},
    [OST_SETTING_GRAD_ACCUMULATION_STEP] = {"grad_accumulation_step", COUNT,
                                            .doc = "How many steps share one reduction."},
    [OST_SETTING_ENABLE_FUSION] = {"enable_all_reduce_fusion", FLAG(false),
                                   .doc = "Whether gradients are reduced in buckets."},
    [OST_SETTING_FUSION_INDICES] = {"all_reduce_fusion_config", read_indices, .most = INT32_MAX,
                                    .doc = "The index of each bucket's last gradient."},
    [OST_SETTING_FUSION_PERCENTAGES] = {"all_reduce_fusion_split_sizes", read_percentages,
                                        .least = 1, .most = 100,
                                        .doc = "Each bucket's percentage of the gradients' bytes."},
    [OST_SETTING_FUSION_BYTES] = {"all_reduce_fusion_bytes", read_integer, .most = INT64_MAX / 2,
                                  .doc = "The most bytes in a bucket; 0 sets no cap."},
    [OST_SETTING_ENABLE_PARALLEL_OPTIMIZER] = {"enable_parallel_optimizer", FLAG(false),
                                               .doc = "Set to False, nothing is sharded."},
    [OST_SETTING_SHARD_SIZE] = {"optimizer_weight_shard_size", read_shard_size, .initial = -1,
                                .doc = "How many ranks the state is sharded over; -1 is all."},
    [OST_SETTING_INTEGRATED_SAVE] = {"optimizer_weight_shard_integrated_save", FLAG(false),
                                     .doc = "Whether shards are gathered before they are saved."},
    [OST_SETTING_STRATEGY_LOAD_FILE] = {"strategy_ckpt_load_file", read_path,
                                        .doc = "The strategy file that build_strategy follows."},
    [OST_SETTING_STRATEGY_SAVE_FILE] = {"strategy_ckpt_save_file", read_path,
                                        .doc = "Where the layout and the parameters are recorded."},
    [OST_SETTING_GROUP_SAVE_FILE] = {"group_ckpt_save_file", read_path,
                                     .doc = "Where the strategy's groups are recorded."},
};

static PyObject *defaults[OST_SETTING_COUNT];

const char *ost_py_setting_name(ost_setting setting)
{
    return rules[setting].name;
}

const char *ost_py_setting_doc(ost_setting setting)
{
    return rules[setting].doc;
}

static void refuse_name(PyObject *name)
{
    PyObject *names = PyTuple_New(OST_SETTING_COUNT);
    for (int i = 0; names && i < OST_SETTING_COUNT; i++) {
        PyObject *known = PyUnicode_FromString(rules[i].name);
        if (known)
            PyTuple_SET_ITEM(names, i, known);
        else
            Py_CLEAR(names);
    }
    if (names)
        Py_XDECREF(
            ost_py_call_helper("orthostrat._context", "refuse_setting", "(ON)", name, names));
}

int ost_py_setting_find(PyObject *name)
{
    if (!PyUnicode_Check(name)) {
        PyErr_Format(PyExc_TypeError, "a setting's name must be a str, not %s",
                     Py_TYPE(name)->tp_name);
        return -1;
    }
    for (int i = 0; i < OST_SETTING_COUNT; i++)
        if (PyUnicode_CompareWithASCIIString(name, rules[i].name) == 0)
            return i;
    refuse_name(name);
    return -1;
}

PyObject *ost_py_setting_read(ost_setting setting, PyObject *value)
{
    return rules[setting].read(&rules[setting], value);
}

PyObject *ost_py_settings_get(const ost_py_settings *settings, ost_setting setting)
{
    return settings->given[setting] ? settings->given[setting] : defaults[setting];
}

int64_t ost_py_settings_number(const ost_py_settings *settings, ost_setting setting)
{
    PyObject *value = ost_py_settings_get(settings, setting);
    return rules[setting].read == read_mode ? find_mode(&rules[setting], value)
                                            : PyLong_AsLongLong(value);
}

void ost_py_settings_clear(ost_py_settings *settings)
{
    for (int i = 0; i < OST_SETTING_COUNT; i++)
        Py_CLEAR(settings->given[i]);
}

static PyObject *make_default(const rule *setting)
{
    if (setting->read == read_flag)
        return PyBool_FromLong(setting->initial);
    if (setting->read == read_mode)
        return PyUnicode_FromString(setting->modes[0]);
    if (setting->read == read_path)
        return PyUnicode_FromString("");
    if (setting->read == read_indices || setting->read == read_percentages)
        return PyTuple_New(0);
    return PyLong_FromLongLong(setting->initial);
}

int ost_py_add_settings(PyObject *Py_UNUSED(module))
{
    for (int i = 0; i < OST_SETTING_COUNT; i++)
        if (!(defaults[i] = make_default(&rules[i])))
            return -1;
    return 0;
}
