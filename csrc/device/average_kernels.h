/* The two kernels of an exact integer average, on the current context's device. One widens values
 * so that their sum cannot wrap, and the other divides that sum.
 *
 * They are PTX, which the driver compiles, so no toolkit is needed. */
#ifndef OST_DEVICE_AVERAGE_KERNELS_H
#define OST_DEVICE_AVERAGE_KERNELS_H

#include "device/driver.h"
#include "op/op.h"

/* What one element becomes: unsigned words, whose sums over the members cannot wrap. */
typedef struct {
    ost_type type;
    size_t count, bytes; /* the number of words, and the bytes of all of them */
} ost_cuda_words;

/* All zero unless `type` is an integer that can be reduced. */
ost_cuda_words ost_cuda_words_of(ost_type type);

/* Loads the kernels. Loading waits for the device's running kernels, which may wait for a peer that
 * waits for the average. So call this before launching any collective. The first use reports a
 * failure. */
void ost_cuda_preload_average(void);

/* Both take the type and the number of members from `op`. Any thread may call, in a capture too. */

/* Queues the conversion of `values` into `words`. */
OST_CHECKED ost_status ost_cuda_widen(const ost_op *op, ost_part values, char *words,
                                      CUstream stream, ost_error *error);
/* Queues the conversion of the members' summed `words` into their averages, `values`. */
OST_CHECKED ost_status ost_cuda_narrow(const ost_op *op, ost_part values, char *words,
                                       CUstream stream, ost_error *error);

#endif
