/* The shared-memory backend, for CPU tensors among the ranks of one host.
 *
 * - rounds.c drives every collective, and compares the members' calls in its first round.
 * - algorithms.c chooses what a collective does in its rounds: direct.c or pipelined.c. On shared
 *   tensors, the members agree through offers.c to use zero_copy.c instead. direct.c and
 *   zero_copy.c derive their copies from the collective's row in op/op.c, so a new collective needs
 *   code here only if that row cannot describe it.
 * - ring.c carries sends and receives, and compares each send with its receive. It leaves the data
 *   of a shared tensor to joint_copy.c. */
#ifndef OST_BACKENDS_SHM_SHM_H
#define OST_BACKENDS_SHM_SHM_H

#include "comm/backend.h"

extern const ost_backend ost_shm_backend;

/* What one round carries to each of `size` members: in a slot, and in the cache line of the flag.
 */
size_t ost_shm_part_bytes(int32_t size);
size_t ost_shm_inline_part_bytes(int32_t size);

#endif
