/* Finds the call site of a call, and the stack of a stuck rank, in Python's frames. */
#ifndef OST_PYTHON_SITES_H
#define OST_PYTHON_SITES_H

#include "python/module.h"

#include "record/site.h"
#include "record/stack.h"

/* benchmarks/overhead.py turns this off in a copy, to time what sites add to each call. */
#ifndef OST_SITES_ENABLED
#define OST_SITES_ENABLED true
#endif

/* The lines of all this process's sites. The GIL guards it. */
extern ost_lines ost_py_lines;

/* The site of the Python code that is calling. It raises nothing and runs no Python code, and
 * takes a few nanoseconds for each frame that is in its cache. */
ost_site ost_py_site(void);

/* Call it now and then. It empties that cache if it is full, so that a program which keeps
 * compiling code does not keep it all. That may run Python code. */
void ost_py_sites_trim(void);

/* An ost_stack_taker, for the thread that made the last call, or else the main thread. It takes the
 * GIL itself. */
void ost_py_take_stack(ost_stack *stack);

#endif
