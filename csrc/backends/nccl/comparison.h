/* All-reduces the members' digests behind the collectives that are due, in a launch of its own: in
 * one with the data, it would change how NCCL cuts that up, and so the order of a sum.
 *
 * No digest goes with a send. NCCL runs a batch's transfers with one peer in steps, so an added one
 * would deadlock against a peer that posts its side one call at a time. The core compares a pair's
 * calls on the host. Members that share only NCCL cannot, so every collective of theirs is due, and
 * carries the digests of the sends and receives before it too.
 *
 * Digests lie in page-locked host memory, which NCCL's kernels reach themselves. So nothing is
 * copied, and reading the result is no driver call that could queue behind a stuck kernel. */
#ifndef OST_BACKENDS_NCCL_COMPARISON_H
#define OST_BACKENDS_NCCL_COMPARISON_H

#include "backends/nccl/transport.h"

/* Locks some memory ahead of the first call. Needs a context. */
OST_CHECKED ost_status ost_nccl_comparison_prepare(ost_error *error);

/* For a ticket that has just been accepted, under the communicator's lock. Sets `compares`. */
OST_CHECKED ost_status ost_nccl_comparison_schedule(ost_nccl_ticket *ticket, ost_error *error);

/* Sets the ticket's `comparison`, if it compares. Needs a context. */
OST_CHECKED ost_status ost_nccl_comparison_plan(ost_nccl_ticket *ticket, ost_error *error);

/* An aborted kernel goes on sending, so its peers may finish over garbage. Where nothing else can
 * tell them, this spoils the digests that follow the data. It comes before the abort. */
void ost_nccl_comparison_spoil(const ost_transport *transport);

/* Both are for a ticket that the device has finished with, and give its memory back. */
ost_agreement ost_nccl_comparison_read(ost_nccl_ticket *ticket);
void ost_nccl_comparison_drop(ost_nccl_ticket *ticket);

#endif
