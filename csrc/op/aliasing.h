/* Finds memory that one operation, or several posted together, would both write and use. */
#ifndef OST_OP_ALIASING_H
#define OST_OP_ALIASING_H

#include "op/op.h"

/* OST_ERR_VALUE if an output overlaps anything, other than in NCCL's in-place forms: the input is
 * the output, or the smaller buffer is this rank's part of the larger. */
OST_CHECKED ost_status ost_aliasing_check(const ost_op *const *ops, size_t count, ost_error *error);

#endif
