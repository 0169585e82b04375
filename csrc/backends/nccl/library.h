/* NCCL, once ost_nccl_load has loaded it. */
#ifndef OST_BACKENDS_NCCL_LIBRARY_H
#define OST_BACKENDS_NCCL_LIBRARY_H

#include <stdbool.h>

#include "backends/nccl/nccl_api.h"
#include "base/symbols.h"

typedef struct {
    OST_NCCL_FUNCTIONS(OST_SYMBOL_FIELD)
    OST_NCCL_TRANSFER_FUNCTIONS(OST_SYMBOL_FIELD)
    bool has_plain_transfers; /* those three are there, and can meet sends and receives: plan.h */
} ost_nccl_api;

extern ost_nccl_api ost_nccl;

/* Words a failure with NCCL's own last message. "In progress" passes: whoever may get it polls. */
OST_CHECKED ost_status ost_nccl_check(ncclResult_t result, const char *action, ost_error *error);
/* The same, but where a peer's end could be the cause it evaluates to OST_ERR_PEER_LOST. That is
 * only a suspicion: `error` still holds an OST_ERR_BACKEND. */
OST_CHECKED ost_status ost_nccl_check_remote(ncclResult_t result, const char *action,
                                             ost_error *error);

/* The three numbers of a version code, for "%d.%d.%d". */
#define OST_NCCL_VERSION_PARTS(code) (code) / 10000, (code) / 100 % 100, (code) % 100

#endif
