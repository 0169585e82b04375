/* Sends and receives between a pair of ranks, through a ring of slots for each direction.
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

/* It serves both directions. Only the rank that last read a message from it may write to it, so an
 * answer goes into cache lines that its sender holds already. */
typedef struct {
    char *data;
    bool is_held; /* by this rank */
} ost_shm_pair_buffer;

/* One rank's end of a ring. */
typedef struct {
    void *ring;
    ost_shm_pair_buffer *pair_buffer;
    int32_t own_rank;
    ost_member peer;
    uint64_t next;  /* counts the slots that this end has written or read */
    uint64_t first; /* the current message's first slot */
    size_t offset;  /* bytes of the current message copied so far */
    ost_shm_chunking chunking;
    ost_shm_copier copier;
    bool awaits_answer; /* to its offer */
    ost_shm_joint_copy joint;
} ost_shm_ring_end;

typedef struct {
    ost_shm_ring_end outgoing, incoming;
    ost_shm_pair_buffer pair_buffer;
} ost_shm_rings;

/* `size` is 1 for a rank that is paired with itself. */
size_t ost_shm_rings_bytes(int32_t size);
/* The rings must not move afterwards. */
void ost_shm_rings_init(ost_shm_rings *rings, const ost_transport_params *params);
ost_step ost_shm_ring_send(ost_shm_ring_end *end, const ost_request *request);
/* Whether the sender has written the slot that this end reads next. */
bool ost_shm_ring_is_readable(const ost_shm_ring_end *end);
ost_step ost_shm_ring_receive(ost_shm_ring_end *end, const ost_request *request, ost_error *error);
/* If a message is under way, the peer can do no harm to this rank from then on. */
void ost_shm_ring_free(ost_shm_ring_end *end);

#endif
