/* Finds memory that one operation, or several posted together, would both write and use. */
#ifndef OST_CORE_OVERLAP_H
#define OST_CORE_OVERLAP_H

#include "core/op.h"

/* OST_ERR_VALUE if an output overlaps anything, other than in NCCL's in-place forms: the input is
 * the output, or the smaller buffer is this rank's part of the larger. */
OST_CHECKED ost_status ost_overlap_check(const ost_op *const *ops, size_t count, ost_error *error);

#endif
