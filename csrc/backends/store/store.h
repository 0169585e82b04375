/* The store backend: barriers, object collectives and comparisons of calls, for ranks that share
 * only the OOB channel. It carries no tensors. Every collective goes through the first member,
 * which compares the calls. */
#ifndef OST_BACKENDS_STORE_STORE_H
#define OST_BACKENDS_STORE_STORE_H

#include "comm/backend.h"

extern const ost_backend ost_store_backend;

#endif
