/* Operations as a series of steps, each of which starts some calls of the library.
 *
 * The library's own collectives are used where they give the same results as our other backends.
 * The rest is sends and receives, with our own reductions. All data goes in chunks, so that counts
 * fit in an int, scratch memory is bounded, and a timeout measures time without progress. */
#ifndef OST_MESSAGING_ALGORITHMS_H
#define OST_MESSAGING_ALGORITHMS_H

#include "messaging/inflight.h"

/* Zero at an operation's start. */
typedef struct {
    size_t steps;
    size_t offset; /* bytes that are done, of the buffer or of each part */
    bool finished;
} ost_msg_cursor;

/* Starts an operation's next step. Call it whenever nothing is in flight, until it sets `finished`.
 * The calls that the last step has started must still be awaited. */
typedef ost_status (*ost_msg_algorithm)(ost_msg_inflight *inflight, const ost_op *op,
                                        ost_msg_cursor *cursor, ost_error *error);

/* Takes a bounded step with an algorithm. OST_STEP_FINISHED once it has nothing left in flight. */
static inline ost_step ost_msg_run(ost_msg_algorithm algorithm, ost_msg_inflight *inflight,
                                   const ost_op *op, ost_msg_cursor *cursor, ost_error *error)
{
    const ost_step step = ost_msg_inflight_test(inflight, error);
    if (step != OST_STEP_FINISHED)
        return step;
    if (!cursor->finished) {
        if (algorithm(inflight, op, cursor, error) != OST_OK)
            return OST_STEP_FAILED;
        cursor->steps++;
    }
    return cursor->finished && inflight->started == 0 ? OST_STEP_FINISHED : OST_STEP_ADVANCED;
}

/* Members that make the same call get the same algorithm. */
ost_msg_algorithm ost_msg_choose(const ost_msg_library *library, const ost_op *op);
ost_msg_algorithm ost_msg_choose_reduction(const ost_msg_library *library, const ost_op *op);

/* These reduce in member order, by sends and receives alone, so they also work among an inflight
 * set's `participants`. The second is an all-reduce of at most a few MiB between two members. */
ost_status ost_msg_reduce_in_slices(ost_msg_inflight *inflight, const ost_op *op,
                                    ost_msg_cursor *cursor, ost_error *error);
ost_status ost_msg_reduce_by_swapping(ost_msg_inflight *inflight, const ost_op *op,
                                      ost_msg_cursor *cursor, ost_error *error);

/* Turns float32 or float64 sums into averages, in the default floating-point mode. `data` need not
 * be aligned. */
void ost_msg_divide(char *data, size_t bytes, ost_type scalar, int32_t members);

/* An algorithm that exchanges the members' calls, and fails unless they agree. */
ost_status ost_msg_compare(ost_msg_inflight *inflight, const ost_op *op, ost_msg_cursor *cursor,
                           ost_error *error);

/* Fills `digest`, and returns the all-reduce that adds it to the other members' digests. That takes
 * less traffic than sending each call to every member. All members get the same sum. Unless it
 * shows agreement, ost_msg_compare has to decide. */
ost_op ost_msg_digest_op(const ost_request *request, ost_digest *digest);

/* The bytes of `part` from `offset` on, but at most `most`. Its `count` is bytes too. */
static inline ost_part ost_msg_chunk(const ost_op *op, ost_part part, size_t offset, size_t most)
{
    const size_t bytes = part.count * op->dtype.size;
    if (offset >= bytes)
        return (ost_part){0};
    return (ost_part){part.data + offset, bytes - offset < most ? bytes - offset : most};
}

#endif
