/* Buffers that NCCL reads and writes directly, with no copy through its own.
 *
 * Registering is local, but NCCL's behaviour is undefined unless all members of a collective pass
 * registered buffers or none does. The callers see to that. No window is ever registered: NCCL's
 * symmetric kernels trust the members' offsets to be equal, and nothing here could check that. */
#ifndef OST_BACKENDS_NCCL_REGISTRATION_H
#define OST_BACKENDS_NCCL_REGISTRATION_H

#include "comm/comm.h"

/* NCCL must be loaded for all of these. This one names the version that is needed. */
OST_CHECKED ost_status ost_nccl_check_registration(ost_error *error);

/* Memory that NCCL can register on every transport. Freeing it waits for nothing. */
OST_CHECKED ost_status ost_nccl_allocate(int32_t device, size_t bytes, char **memory,
                                         ost_error *error);
void ost_nccl_free(int32_t device, char *memory);

/* Keeps registered memory alive. `release` is called on a helper thread, once the memory has been
 * deregistered or NCCL's communicator has ended, or at once if nothing was registered. */
typedef struct {
    void (*release)(void *context);
    void *context;
} ost_nccl_hold;

typedef struct {
    ost_comm *comm; /* its members must be connected on their devices */
    char *data;
    size_t bytes;
    ost_nccl_hold hold; /* may be zero */
    int64_t timeout;
} ost_nccl_buffer;

/* No lock is held. NCCL's own settings may turn registration off, which is no error. */
OST_CHECKED ost_status ost_nccl_register(const ost_nccl_buffer *buffer, bool *is_registered,
                                         ost_waiter *waiter, ost_error *error);
/* Waits for the communicator's pending collectives first. It does nothing if the buffer is not
 * registered, or the communicator has ended. */
OST_CHECKED ost_status ost_nccl_deregister(const ost_nccl_buffer *buffer, ost_waiter *waiter,
                                           ost_error *error);

#endif
