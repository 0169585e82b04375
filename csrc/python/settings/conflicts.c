/* Refuses settings that conflict with each other or with the job. */
#include "python/settings/settings.h"

#include "python/errors.h"

#define REFUSE(...) (PyErr_Format(ost_py_StrategyError, __VA_ARGS__), -1)

static long long number(const ost_py_settings *settings, ost_setting setting)
{
    return ost_py_settings_number(settings, setting);
}

/* `source` says where the number of ranks comes from. */
static int check_stages(const ost_py_settings *settings, long long ranks, const char *source)
{
    const long long stages = number(settings, OST_SETTING_PIPELINE_STAGES);
    return ranks % stages == 0 ? 0
                               : REFUSE("pipeline_stages is %lld, which does not divide %s, %lld",
                                        stages, source, ranks);
}

static int check_device_num(const ost_py_settings *settings)
{
    if (!settings->given[OST_SETTING_DEVICE_NUM])
        return 0;
    const long long ranks = number(settings, OST_SETTING_DEVICE_NUM);
    const long long rank = number(settings, OST_SETTING_GLOBAL_RANK);
    const long long shards = number(settings, OST_SETTING_SHARD_SIZE);
    if (rank >= ranks)
        return REFUSE("global_rank is %lld, but must be below device_num, %lld", rank, ranks);
    if (shards > ranks)
        return REFUSE("optimizer_weight_shard_size is %lld, but device_num is only %lld", shards,
                      ranks);
    return check_stages(settings, ranks, "device_num");
}

static int check_mode(const ost_py_settings *settings)
{
    PyObject *mode = settings->given[OST_SETTING_PARALLEL_MODE];
    const long long stages = number(settings, OST_SETTING_PIPELINE_STAGES);
    if (mode && stages > 1 &&
        (PyUnicode_CompareWithASCIIString(mode, "stand_alone") == 0 ||
         PyUnicode_CompareWithASCIIString(mode, "data_parallel") == 0))
        return REFUSE("pipeline_stages is %lld, but parallel_mode %R gives every rank the whole "
                      "model; use 'hybrid_parallel' or 'semi_auto_parallel'",
                      stages, mode);
    return 0;
}

static int check_files(const ost_py_settings *settings)
{
    PyObject *groups = ost_py_settings_get(settings, OST_SETTING_GROUP_SAVE_FILE);
    for (ost_setting other = OST_SETTING_STRATEGY_LOAD_FILE;
         other <= OST_SETTING_STRATEGY_SAVE_FILE; other++)
        if (PyUnicode_GET_LENGTH(groups) > 0 &&
            PyUnicode_Compare(groups, ost_py_settings_get(settings, other)) == 0)
            return REFUSE("group_ckpt_save_file and %s are both %R, but are different files",
                          ost_py_setting_name(other), groups);
    return 0;
}

int ost_py_settings_check_fusion(PyObject *indices, PyObject *percentages, PyObject *group)
{
    if (PyTuple_GET_SIZE(indices) == 0 || PyTuple_GET_SIZE(percentages) == 0)
        return 0;
    return group ? REFUSE("group %R would be cut both at the indices %R and by the percentages %R; "
                          "set one of the lists to []",
                          group, indices, percentages)
                 : REFUSE("all_reduce_fusion_config %R and all_reduce_fusion_split_sizes %R both "
                          "cut the buckets; set one of them to []",
                          indices, percentages);
}

int ost_py_settings_check(const ost_py_settings *settings)
{
    if (check_device_num(settings) < 0 || check_mode(settings) < 0 || check_files(settings) < 0)
        return -1;
    return ost_py_settings_check_fusion(
        ost_py_settings_get(settings, OST_SETTING_FUSION_INDICES),
        ost_py_settings_get(settings, OST_SETTING_FUSION_PERCENTAGES), NULL);
}

int ost_py_settings_check_job(const ost_py_settings *settings, int32_t rank, int32_t world_size)
{
    const long long own_size = number(settings, OST_SETTING_DEVICE_NUM);
    const long long own_rank = number(settings, OST_SETTING_GLOBAL_RANK);
    if (settings->given[OST_SETTING_DEVICE_NUM] && own_size != world_size)
        return REFUSE("device_num is %lld, but the job's size is %d", own_size, world_size);
    if (settings->given[OST_SETTING_GLOBAL_RANK] && own_rank != rank)
        return REFUSE("global_rank is %lld, but this process is rank %d of the job", own_rank,
                      rank);
    return check_stages(settings, world_size, "the job's size");
}
