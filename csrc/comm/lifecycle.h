/* Starting and stopping jobs, and acquiring and closing their communicators. */
#ifndef OST_COMM_LIFECYCLE_H
#define OST_COMM_LIFECYCLE_H

#include "comm/comm.h"

#endif
