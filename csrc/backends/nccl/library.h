/* NCCL's functions, which ost_nccl_load fills in, and the translation of its errors. */
#ifndef OST_BACKENDS_NCCL_LIBRARY_H
#define OST_BACKENDS_NCCL_LIBRARY_H

#include <stdbool.h>

#include "backends/nccl/nccl_api.h"
#include "base/symbols.h"

typedef struct {
    OST_NCCL_FUNCTIONS(OST_SYMBOL_FIELD)
    OST_NCCL_TRANSFER_FUNCTIONS(OST_SYMBOL_FIELD)
    OST_NCCL_OPTIONAL_FUNCTIONS(OST_SYMBOL_FIELD)
    bool has_native_transfers; /* the transfers exist, and match sends and receives: see calls.h */
    int32_t ranks_per_id;      /* ORTHOSTRAT_NCCL_RANKS_PER_ID */
} ost_nccl_api;

extern ost_nccl_api ost_nccl;

/* Turns NCCL's result into a status, and quotes NCCL's last message. "In progress" counts as
 * success: a caller that can get it polls afterwards. */
OST_CHECKED ost_status ost_nccl_check(ncclResult_t result, const char *action, ost_error *error);
/* The same, but returns OST_ERR_PEER_LOST if a peer's death could be the cause. That is only a
 * suspicion: `error` still holds an OST_ERR_BACKEND. */
OST_CHECKED ost_status ost_nccl_check_remote(ncclResult_t result, const char *action,
                                             ost_error *error);
/* Whether NCCL's last error is that two ranks use one GPU. NCCL has no code for that. */
bool ost_nccl_saw_duplicate_gpu(void);

/* The three numbers of a version code, for "%d.%d.%d". */
#define OST_NCCL_VERSION_PARTS(code) (code) / 10000, (code) / 100 % 100, (code) % 100

#endif
