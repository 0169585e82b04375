/* Copies that may convert the element type. They carry tensors into and out of flat buffers. */
#ifndef OST_OP_CONVERT_H
#define OST_OP_CONVERT_H

#include "op/dtype.h"

/* `to` and `from` are the same or do not overlap. They need no alignment on the host, and on a
 * device that of their type.
 *
 * With equal types and a divisor of 1 the bytes are copied, whatever the type. Otherwise both are
 * float16, bfloat16, float32 or float64: the value is divided in float64 if either is that, else in
 * float32, and rounded to nearest, ties to even; from float64 to 16 bits by way of float32. A NaN
 * stays one. So the host and a device give the same numbers. */
typedef struct {
    char *to;
    const char *from;            /* NULL for zeros */
    size_t count;                /* elements; may be 0 */
    ost_type to_type, from_type; /* neither is OST_OPAQUE */
} ost_conversion;

/* For CPU memory. No conversion's output may overlap another conversion. */
void ost_convert_all(const ost_conversion *conversions, size_t count, int32_t divisor);

#endif
