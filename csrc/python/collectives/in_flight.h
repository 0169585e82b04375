/* Tracks the CPU calls that are running in the background, so that no other call races with them
 * for a tensor. Everything here needs the GIL. */
#ifndef OST_PYTHON_COLLECTIVES_IN_FLIGHT_H
#define OST_PYTHON_COLLECTIVES_IN_FLIGHT_H

#include "python/collectives/work.h"

extern ost_py_work *ost_py_newest_in_flight;

/* For work that has been posted. Removing is harmless if it was not added. */
void ost_py_in_flight_add(ost_py_work *work);
void ost_py_in_flight_remove(ost_py_work *work);

/* Raises ValueError if one of the latest few still uses memory that `work` uses, one of the two
 * writes it, and nothing orders them. */
int ost_py_in_flight_check(const ost_py_work *work);

#endif
