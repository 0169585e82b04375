/* Sorts gradients into buckets, each of which is reduced as one unit. */
#ifndef OST_TRAINING_BUCKETS_H
#define OST_TRAINING_BUCKETS_H

#include "training/tensor_meta.h"

typedef struct {
    bool enabled; /* otherwise each gradient is a bucket */
    /* At most one of these two lists is given. */
    const int64_t *indices; /* rising; each is the last gradient before a cut */
    size_t index_count;
    const double *percentages; /* of all bytes; a cut follows the gradient that completes each */
    size_t percentage_count;
    size_t cap; /* bytes that a bucket of several gradients may have, or 0 */
} ost_fusion;

/* A bucket has one element type. Buckets are numbered in the order of their first gradients, and
 * bucket b has the gradients indices[starts[b]] up to indices[starts[b + 1]], in rising order. */
typedef struct {
    size_t count;
    size_t *starts, *indices;
    size_t *bucket_of; /* by gradient */
} ost_buckets;

/* Free the result even after a failure. */
OST_CHECKED ost_status ost_buckets_assign(ost_buckets *buckets, const ost_tensor_meta *metas,
                                          size_t count, const ost_fusion *fusion, ost_error *error);
void ost_buckets_free(ost_buckets *buckets);

#endif
