/* The planner's structs as dicts. Reading checks each value's type and range, and names it. */
#ifndef OST_PYTHON_TOOLS_PLANNER_FIELDS_H
#define OST_PYTHON_TOOLS_PLANNER_FIELDS_H

#include "python/module.h"

#include "planner/tuning.h"

typedef struct {
    const char *name;
    size_t offset;
    enum {
        OST_PY_COUNT,
        OST_PY_SHARD_COUNT,
        OST_PY_NUMBER,
        OST_PY_FLAG,
        OST_PY_FLAG_AS_COUNT,
        OST_PY_WORD, /* stored as its place in `words` */
        OST_PY_ORDER,
    } kind;
    bool is_optional;
    double least, most;
    const char *words[3];
} ost_py_field;

/* Each describes one struct. A dict may have other keys too, and so hold a whole problem. */
extern const ost_py_field ost_py_model_fields[], ost_py_device_fields[], ost_py_constants_fields[],
    ost_py_cluster_fields[], ost_py_job_fields[], ost_py_config_fields[], ost_py_tuner_fields[],
    ost_py_framework_fields[];

/* None leaves an optional field as it is, or with `all_optional` any field. */
int ost_py_read_fields(PyObject *dict, const ost_py_field *fields, bool all_optional, void *record);
PyObject *ost_py_write_fields(const ost_py_field *fields, const void *record);

/* None is read as a partition with no stages. */
int ost_py_read_partition(PyObject *stage_layers, ost_partition *partition);

#endif
