/* The Schedule type, and the reading of a schedule's arguments. */
#ifndef OST_PYTHON_STRATEGY_SCHEDULE_TYPE_H
#define OST_PYTHON_STRATEGY_SCHEDULE_TYPE_H

#include "python/module.h"

#include "pipeline/schedule.h"

/* `kind` and `chunks` may be NULL, for 1F1B and one chunk. */
int ost_py_read_schedule(PyObject *kind, int64_t stages, PyObject *micro_batches, PyObject *chunks,
                         ost_pipeline *pipeline);

#endif
