/* Sends and receives in one direction, through a ring of slots.
 *
 * A send finishes only when its receive has accepted it. So both sides learn of a mismatch, and
 * a program that works with small messages also works with large ones and on a GPU.
 *
 * A large message from a shared tensor takes two slots. The first offers the tensor's address, and
 * if the receiver cannot map that, the data follows as usual. The second confirms that the sender
 * had not given up when both had finished copying. */
#ifndef OST_BACKENDS_SHM_RING_H
#define OST_BACKENDS_SHM_RING_H

#include "backends/shm/copier.h"
#include "backends/shm/joint_copy.h"
#include "comm/backend.h"

/* One rank's end of a ring. Set the first three fields and zero the rest. */
typedef struct {
    void *ring;
    int32_t own_rank;
    ost_member peer;
    uint64_t next;  /* counts the slots that this end has written or read */
    uint64_t first; /* the current message's first slot */
    size_t offset;  /* bytes of the current message copied so far */
    ost_shm_copier copier;
    bool awaits_answer; /* to its offer */
    ost_shm_joint_copy joint;
} ost_shm_ring_end;

size_t ost_shm_ring_bytes(void);
ost_step ost_shm_ring_send(ost_shm_ring_end *end, const ost_request *request);
/* Whether the sender has written the slot that this end reads next. */
bool ost_shm_ring_is_readable(const ost_shm_ring_end *end);
ost_step ost_shm_ring_receive(ost_shm_ring_end *end, const ost_request *request, ost_error *error);
/* If a message is under way, the peer can do no harm to this rank from then on. */
void ost_shm_ring_free(ost_shm_ring_end *end);

#endif
