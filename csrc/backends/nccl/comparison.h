/* Comparing the members' calls on NCCL. After each collective for which a comparison is due, the
 * members all-reduce the digests of their calls. That is a separate launch: in one launch with the
 * data, it would change how NCCL splits the data, and so the order of a sum.
 *
 * No digest goes with a send. NCCL runs a batch's transfers with one peer in steps, so an added
 * transfer would deadlock against a peer that posts its side one call at a time. The core compares
 * a pair's calls on the CPU instead. Members that share only NCCL cannot do that, so they compare
 * at every collective, which also carries the digests of the sends and receives before it.
 *
 * Digests lie in pinned memory, which NCCL's kernels access directly. So nothing is copied, and
 * reading the result needs no driver call that could queue behind a stuck kernel. */
#ifndef OST_BACKENDS_NCCL_COMPARISON_H
#define OST_BACKENDS_NCCL_COMPARISON_H

#include "backends/nccl/transport.h"

/* Pins some memory ahead of the first call. Needs a context. */
OST_CHECKED ost_status ost_nccl_comparison_prepare(ost_error *error);

/* Decides whether a newly accepted work item carries a comparison, and sets `compares`. Needs the
 * communicator's lock. */
OST_CHECKED ost_status ost_nccl_comparison_schedule(ost_nccl_work *work, ost_error *error);

/* Sets the work item's `comparison`, if it compares. Needs a context. */
OST_CHECKED ost_status ost_nccl_comparison_begin(ost_nccl_work *work, ost_error *error);

/* An aborted kernel goes on sending, so its peers may finish with garbage. If the members share
 * only NCCL, this warns those peers by corrupting the digests that follow the data. Call it before
 * the abort. */
void ost_nccl_comparison_poison(const ost_transport *transport);

/* Both release the digest's memory, so the device must have finished with the work item. */
ost_agreement ost_nccl_comparison_read(ost_nccl_work *work);
void ost_nccl_comparison_drop(ost_nccl_work *work);

#endif
