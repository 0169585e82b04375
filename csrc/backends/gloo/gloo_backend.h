/* The Gloo backend, for CPU tensors between hosts in a job without MPI.
 *
 * Gloo connects every member to every other, which a job on GPUs should not pay for. So a link
 * begins on the store backend, and moves to Gloo at its first call with tensors. That call is
 * compared through the store, so all members move at the same call. The two directions of a pair
 * move separately.
 *
 * Only Gloo's sends and receives are used; the operations are those of messaging/schedule.h.
 * connection.c runs the threads that wait in Gloo, and binding.h is all that it knows of Gloo. */
#ifndef OST_BACKENDS_GLOO_GLOO_BACKEND_H
#define OST_BACKENDS_GLOO_GLOO_BACKEND_H

#include "backends/gloo/binding.h"

/* Every call must pass the same arguments. */
const ost_backend *ost_gloo_backend(const ost_gloo_binding *binding, const ost_backend *store);

#endif
