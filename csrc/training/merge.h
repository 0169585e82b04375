/* Carries changes of a model's weights, as by loading them, into the master copy in a shard. */
#ifndef OST_TRAINING_MERGE_H
#define OST_TRAINING_MERGE_H

#include "op/convert.h"

/* Where a weight's bits differ from `known`, the master takes the weight, unless it rounds to that
 * already and so keeps its low bits. `known` then holds the weights.
 *
 * `weights` and `known` are floats of one type, and the master's is that or wider. */
typedef struct {
    char *master, *known;
    const char *weights;
    size_t count;
    ost_type master_type, type;
} ost_merge;

/* Runs the merge on CPU memory. */
void ost_merge_run(const ost_merge *merge);

/* Whether the master, rounded, differs from `known`. It reads CPU memory, and ignores `weights`. */
bool ost_merge_master_has_changed(const ost_merge *merge);

/* merge_kernel.c */

/* CUDA C++ that includes no header. */
extern const char ost_merge_kernel_source[];

/* Compiles and loads the kernel, with the contract of ost_cuda_prepare_kernel. */
OST_CHECKED ost_status ost_merge_prepare(int32_t device, ost_error *error);

/* Queues what ost_merge_run does, on a prepared device, in a capture too. `count` is above 0. */
OST_CHECKED ost_status ost_merge_launch(int32_t device, const ost_merge *merge, void *stream,
                                        ost_error *error);

#endif
