/* Reads what orthostrat._checkpoint passes to C. */
#ifndef OST_PYTHON_TOOLS_CHECKPOINT_H
#define OST_PYTHON_TOOLS_CHECKPOINT_H

#include "python/module.h"

#include "checkpoint/region.h"

/* Reads a (start, shape, first, last). It refuses one that is empty, or whose arithmetic could
 * overflow. */
int ost_py_read_region(PyObject *given, int64_t element_bytes, ost_region *region);

#endif
