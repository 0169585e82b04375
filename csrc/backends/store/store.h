/* Barriers, objects and comparisons among ranks that have only letters in common. Every call goes
 * through the first member, which compares them. */
#ifndef OST_BACKENDS_STORE_STORE_H
#define OST_BACKENDS_STORE_STORE_H

#include "comm/backend.h"

extern const ost_backend ost_store_backend;

#endif
