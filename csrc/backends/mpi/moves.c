/* The operations that reduce nothing. */
#include "backends/mpi/algorithms.h"
#include "op/reduce.h"

static const size_t PIECE = (size_t)16 << 20U;
/* Up to here, fewer messages are worth a copy. */
static const size_t SMALL_GATHER = (size_t)256 << 10U;

static ost_status barrier(ost_mpi_flight *flight, const ost_op *op, ost_mpi_cursor *cursor,
                          ost_error *error)
{
    (void)op;
    cursor->finished = true;
    return ost_mpi_flight_add(flight, &(ost_mpi_call){.kind = OST_MPI_BARRIER}, error);
}

static ost_status broadcast(ost_mpi_flight *flight, const ost_op *op, ost_mpi_cursor *cursor,
                            ost_error *error)
{
    const ost_part whole = op->position == op->root ? ost_op_sent(op, 0) : ost_op_received(op, 0);
    const ost_part piece = ost_mpi_piece(op, whole, cursor->offset, PIECE);
    cursor->offset += piece.count;
    cursor->finished = piece.count < PIECE;
    const ost_mpi_call call = {.kind = OST_MPI_BROADCAST,
                               .output = piece.data,
                               .count = (int)piece.count,
                               .peer = op->root};
    return piece.count ? ost_mpi_flight_add(flight, &call, error) : OST_OK;
}

/* Through scratch, since a member's output may be a list. */
static ost_status gather_small(ost_mpi_flight *flight, const ost_op *op, ost_mpi_cursor *cursor,
                               ost_error *error)
{
    const size_t bytes = op->send.count * op->dtype.size;
    if (cursor->steps == 0) {
        OST_TRY(ost_mpi_flight_reserve(flight, bytes * (size_t)op->size, error));
        const ost_mpi_call call = {.kind = OST_MPI_ALL_GATHER,
                                   .input = op->send.data,
                                   .output = flight->scratch,
                                   .count = (int)bytes};
        return ost_mpi_flight_add(flight, &call, error);
    }
    for (int32_t member = 0; member < op->size; member++)
        ost_copy(ost_op_received(op, member).data, flight->scratch + (size_t)member * bytes, bytes);
    cursor->finished = true;
    return OST_OK;
}

/* A flow ends with a piece that is not full, even an empty one, so any wrong size is noticed. */
static ost_status move_piece(ost_mpi_flight *flight, const ost_op *op, bool sends, int32_t member,
                             ost_mpi_cursor *cursor, ost_error *error)
{
    const ost_part whole = sends ? ost_op_sent(op, member) : ost_op_received(op, member);
    if (whole.count * op->dtype.size < cursor->offset)
        return OST_OK;
    const ost_part piece = ost_mpi_piece(op, whole, cursor->offset, PIECE);
    cursor->finished &= piece.count < PIECE;
    return sends ? ost_mpi_flight_send(flight, piece.data, piece.count, member, OST_MPI_TAG_DATA,
                                       error)
                 : ost_mpi_flight_receive(flight, piece.data, piece.count, member, OST_MPI_TAG_DATA,
                                          error);
}

static ost_status transfer(ost_mpi_flight *flight, const ost_op *op, ost_mpi_cursor *cursor,
                           ost_error *error)
{
    cursor->finished = true;
    OST_TRY(
        move_piece(flight, op, op->kind == OST_SEND, 1 - flight->params->position, cursor, error));
    cursor->offset += PIECE;
    return OST_OK;
}

/* Each member starts with its neighbours, so that none is written to by all at once. */
static ost_status exchange(ost_mpi_flight *flight, const ost_op *op, ost_mpi_cursor *cursor,
                           ost_error *error)
{
    const int32_t own = op->position;
    cursor->finished = true;
    for (int32_t distance = 1; distance < op->size; distance++) {
        const int32_t from = (own + op->size - distance) % op->size;
        const int32_t to = (own + distance) % op->size;
        if (ost_op_sends(op, from) && ost_op_receives(op, own))
            OST_TRY(move_piece(flight, op, false, from, cursor, error));
        if (ost_op_sends(op, own) && ost_op_receives(op, to))
            OST_TRY(move_piece(flight, op, true, to, cursor, error));
    }
    if (ost_op_sends(op, own) && ost_op_receives(op, own)) {
        const ost_part from = ost_mpi_piece(op, ost_op_sent(op, own), cursor->offset, PIECE);
        const ost_part to = ost_mpi_piece(op, ost_op_received(op, own), cursor->offset, PIECE);
        ost_copy(to.data, from.data, from.count);
        cursor->finished &= from.count < PIECE;
    }
    cursor->offset += PIECE;
    return OST_OK;
}

ost_mpi_algorithm ost_mpi_choose(const ost_op *op)
{
    const ost_rule *rule = &ost_rules[op->kind];
    if (rule->reduces)
        return ost_mpi_choose_reduction(op);
    if (rule->pairwise)
        return transfer;
    if (op->kind == OST_BARRIER)
        return barrier;
    if (op->kind == OST_BROADCAST)
        return broadcast;
    const size_t total = op->send.count * op->dtype.size * (size_t)op->size;
    const bool is_small = op->size > 2 && !op->uneven && total > 0 && total <= SMALL_GATHER;
    return op->kind == OST_ALL_GATHER && is_small ? gather_small : exchange;
}
