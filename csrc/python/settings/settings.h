/* The settings of a ParallelContext: their names, defaults and legal values, alone and together. */
#ifndef OST_PYTHON_SETTINGS_SETTINGS_H
#define OST_PYTHON_SETTINGS_SETTINGS_H

#include "python/module.h"

typedef enum {
    OST_SETTING_PARALLEL_MODE,
    OST_SETTING_DEVICE_NUM,
    OST_SETTING_GLOBAL_RANK,
    OST_SETTING_PIPELINE_STAGES,
    OST_SETTING_SEARCH_MODE,
    OST_SETTING_COMMUNI_PARALLEL_MODE,
    OST_SETTING_PARAMETER_BROADCAST,
    OST_SETTING_FULL_BATCH,
    OST_SETTING_GRADIENTS_MEAN,
    OST_SETTING_GRADIENT_FP32_SYNC,
    OST_SETTING_LOSS_REPEATED_MEAN,
    OST_SETTING_GRAD_ACCUMULATION_STEP,
    OST_SETTING_ENABLE_FUSION,
    OST_SETTING_FUSION_INDICES,
    OST_SETTING_FUSION_PERCENTAGES,
    OST_SETTING_FUSION_BYTES,
    OST_SETTING_ENABLE_PARALLEL_OPTIMIZER,
    OST_SETTING_SHARD_SIZE,
    OST_SETTING_INTEGRATED_SAVE,
    OST_SETTING_STRATEGY_LOAD_FILE,
    OST_SETTING_STRATEGY_SAVE_FILE,
    OST_SETTING_GROUP_SAVE_FILE,
    OST_SETTING_COUNT,
} ost_setting;

/* Each is NULL while it is not set, and else a bool, int, str or tuple of ints, never a subclass.
 * So no Python code runs when one is read, compared or freed. */
typedef struct {
    PyObject *given[OST_SETTING_COUNT];
} ost_py_settings;

const char *ost_py_setting_name(ost_setting setting);
const char *ost_py_setting_doc(ost_setting setting);

/* The setting of that name, or -1 with a ValueError that suggests the nearest. */
int ost_py_setting_find(PyObject *name);

/* A new reference to what is stored for the user's `value`, if that is legal by itself. */
PyObject *ost_py_setting_read(ost_setting setting, PyObject *value);

/* The setting's value, or its default. The reference is borrowed. */
PyObject *ost_py_settings_get(const ost_py_settings *settings, ost_setting setting);
/* The value of a flag or an integer, or the position of a mode among its names. */
int64_t ost_py_settings_number(const ost_py_settings *settings, ost_setting setting);

/* Drops every value, so that no setting is set. */
void ost_py_settings_clear(ost_py_settings *settings);

/* conflicts.c. A setting that is not set conflicts with nothing. */

int ost_py_settings_check(const ost_py_settings *settings);
int ost_py_settings_check_job(const ost_py_settings *settings, int32_t rank, int32_t world_size);
/* `group` is a name, or NULL for the general lists. */
int ost_py_settings_check_fusion(PyObject *indices, PyObject *percentages, PyObject *group);

#endif
