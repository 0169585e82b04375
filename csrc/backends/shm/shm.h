/* The back end for host memory among the ranks of one host. */
#ifndef OST_BACKENDS_SHM_SHM_H
#define OST_BACKENDS_SHM_SHM_H

#include "comm/backend.h"

extern const ost_backend ost_shm_backend;

#endif
