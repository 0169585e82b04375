/* The methods of ParallelContext. Those that only combine other parts are written in Python. */
#ifndef OST_PYTHON_CONTEXT_CONTEXT_METHODS_H
#define OST_PYTHON_CONTEXT_CONTEXT_METHODS_H

#include "python/module.h"

extern PyMethodDef ost_py_context_methods[];

#endif
