/* The algorithms of the operations that reduce. */
#include <fenv.h>

#include "messaging/algorithms.h"
#include "op/reduce.h"

/* The bytes that a member handles in one step. */
static const size_t CHUNK_BYTES = (size_t)4 << 20U;
/* A multiple of every element's size. A smaller slice is not worth its messages. */
static const size_t SLICE_UNIT = 1024;

#define DIVIDE(type)                                      \
    for (size_t at = 0; at < bytes; at += sizeof(type)) { \
        type value;                                       \
        memcpy(&value, data + at, sizeof value);          \
        value /= (type)members;                           \
        memcpy(data + at, &value, sizeof value);          \
    }

void ost_msg_divide(char *data, size_t bytes, ost_type scalar, int32_t members)
{
    /* A framework may have turned on flush-to-zero, and in one rank only. */
    fenv_t mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    if (scalar == OST_FLOAT32) {
        DIVIDE(float)
    } else {
        DIVIDE(double)
    }
    fesetenv(&mode);
}

static ost_status all_reduce_natively(ost_msg_inflight *inflight, const ost_op *op,
                                      ost_msg_cursor *cursor, ost_error *error)
{
    const ost_dtype scalar = ost_dtype_scalar(op->dtype);
    /* MPI's loops may assume alignment. */
    const bool bounces = ((uintptr_t)op->send.data | (uintptr_t)op->recv.data) % scalar.size != 0;
    if (cursor->steps > 0) {
        const ost_part done =
            ost_msg_chunk(op, ost_op_recv_part(op, 0), cursor->offset, CHUNK_BYTES);
        char *result = bounces ? inflight->scratch : done.data;
        if (op->redop == OST_AVG)
            ost_msg_divide(result, done.count, scalar.type, op->size);
        ost_copy(done.data, result, done.count);
        cursor->offset += done.count;
    }
    const ost_part input = ost_msg_chunk(op, ost_op_send_part(op, 0), cursor->offset, CHUNK_BYTES);
    if ((cursor->finished = input.count == 0))
        return OST_OK;
    ost_msg_call call = {.kind = OST_MSG_ALL_REDUCE,
                         .input = bounces || op->send.data == op->recv.data ? NULL : input.data,
                         .output = op->recv.data + cursor->offset,
                         .count = (int)(input.count / scalar.size),
                         .type = scalar.type,
                         .redop = op->redop};
    if (bounces) {
        OST_TRY(ost_msg_inflight_reserve(inflight, input.count, error));
        ost_copy(call.output = inflight->scratch, input.data, input.count);
    }
    return ost_msg_inflight_add(inflight, &call, error);
}

/* In a reduction by sends and receives, each member reduces one slice of every chunk. */

static size_t round_up(size_t bytes, size_t parts)
{
    return (bytes + parts * SLICE_UNIT - 1) / (parts * SLICE_UNIT) * SLICE_UNIT;
}

static size_t slice_bytes(const ost_op *op)
{
    const size_t whole = op->send.count * op->dtype.size;
    const bool fits = op->kind != OST_REDUCE_SCATTER && whole < CHUNK_BYTES;
    return round_up(fits ? whole : CHUNK_BYTES, (size_t)op->size);
}

/* Where `owner`'s slice lies in `part`, which is what this rank sends it or gets from it. */
static ost_part slice_of(const ost_op *op, ost_part part, int32_t owner, size_t offset)
{
    const size_t bytes = slice_bytes(op);
    const size_t start = op->kind == OST_REDUCE_SCATTER ? 0 : (size_t)owner * bytes;
    return ost_msg_chunk(op, part, offset + start, bytes);
}

static ost_part input_for(const ost_op *op, int32_t owner, size_t offset)
{
    return slice_of(op, ost_op_send_part(op, owner), owner, offset);
}

/* Scratch holds a pointer to each member's contribution, and then room for them. */
static char *buffer_of(const ost_msg_inflight *inflight, const ost_op *op, int32_t member,
                       size_t bytes)
{
    return inflight->scratch + (size_t)op->size * sizeof(char *) + (size_t)member * bytes;
}

static ost_status scatter_slices(ost_msg_inflight *inflight, const ost_op *op,
                                 ost_msg_cursor *cursor, ost_error *error)
{
    const size_t bytes = input_for(op, op->position, cursor->offset).count;
    OST_TRY(ost_msg_inflight_reserve(inflight, (size_t)op->size * (sizeof(char *) + bytes), error));
    for (int32_t distance = 1; distance < op->size; distance++) {
        const int32_t from = (op->position + op->size - distance) % op->size;
        const int32_t to = (op->position + distance) % op->size;
        const ost_part sent = input_for(op, to, cursor->offset);
        if (bytes > 0)
            OST_TRY(ost_msg_inflight_receive(inflight, buffer_of(inflight, op, from, bytes), bytes,
                                             from, OST_MSG_TAG_DATA, error));
        if (sent.count > 0)
            OST_TRY(ost_msg_inflight_send(inflight, sent.data, sent.count, to, OST_MSG_TAG_DATA,
                                          error));
    }
    cursor->finished = inflight->started == 0;
    return OST_OK;
}

static ost_part reduce_own_slice(const ost_msg_inflight *inflight, const ost_op *op, size_t offset)
{
    const int32_t own = op->position;
    const ost_part input = input_for(op, own, offset);
    if (input.count == 0)
        return input;
    const char **inputs = (const char **)inflight->scratch;
    for (int32_t member = 0; member < op->size; member++)
        inputs[member] = member == own ? input.data : buffer_of(inflight, op, member, input.count);
    char *output = ost_op_receives(op, own)
                       ? slice_of(op, ost_op_recv_part(op, own), own, offset).data
                       : buffer_of(inflight, op, own, input.count);
    ost_reduce(&(ost_reduction){.scalar = ost_dtype_scalar(op->dtype).type,
                                .redop = op->redop,
                                .input_count = op->size,
                                .inputs = inputs,
                                .output = output,
                                .bytes = input.count});
    return (ost_part){output, input.count};
}

static ost_status gather_slices(ost_msg_inflight *inflight, const ost_op *op, ost_part result,
                                size_t offset, ost_error *error)
{
    for (int32_t distance = 1; distance < op->size; distance++) {
        const int32_t from = (op->position + op->size - distance) % op->size;
        const int32_t to = (op->position + distance) % op->size;
        const ost_part output = slice_of(op, ost_op_recv_part(op, from), from, offset);
        if (output.count > 0)
            OST_TRY(ost_msg_inflight_receive(inflight, output.data, output.count, from,
                                             OST_MSG_TAG_DATA, error));
        if (result.count > 0 && ost_op_receives(op, to))
            OST_TRY(ost_msg_inflight_send(inflight, result.data, result.count, to, OST_MSG_TAG_DATA,
                                          error));
    }
    return OST_OK;
}

ost_status ost_msg_reduce_in_slices(ost_msg_inflight *inflight, const ost_op *op,
                                    ost_msg_cursor *cursor, ost_error *error)
{
    if (cursor->steps % 2 == 0)
        return scatter_slices(inflight, op, cursor, error);
    const size_t offset = cursor->offset;
    const ost_part result = reduce_own_slice(inflight, op, offset);
    const bool scatters = op->kind == OST_REDUCE_SCATTER;
    cursor->offset += slice_bytes(op) * (scatters ? 1 : (size_t)op->size);
    return scatters ? OST_OK : gather_slices(inflight, op, result, offset, error);
}

/* Receives the partner's data into scratch. The last message is never full, so any wrong size is
 * noticed. */
static ost_status swap(ost_msg_inflight *inflight, const char *data, size_t bytes, int32_t partner,
                       ost_error *error)
{
    const size_t most = inflight->library->eager_bytes;
    OST_TRY(ost_msg_inflight_reserve(inflight, bytes, error));
    for (size_t at = 0; at <= bytes; at += most) {
        const size_t chunk = bytes - at < most ? bytes - at : most;
        OST_TRY(ost_msg_inflight_receive(inflight, inflight->scratch + at, chunk, partner,
                                         OST_MSG_TAG_DATA, error));
    }
    for (size_t at = 0; at <= bytes; at += most) {
        const size_t chunk = bytes - at < most ? bytes - at : most;
        OST_TRY(
            ost_msg_inflight_send(inflight, data + at, chunk, partner, OST_MSG_TAG_DATA, error));
    }
    return OST_OK;
}

/* Between two members, exchanging whole tensors sends no more bytes than slices do, and takes one
 * trip. */
ost_status ost_msg_reduce_by_swapping(ost_msg_inflight *inflight, const ost_op *op,
                                      ost_msg_cursor *cursor, ost_error *error)
{
    const size_t bytes = op->send.count * op->dtype.size;
    const int32_t partner = 1 - op->position;
    if (cursor->steps == 0)
        return swap(inflight, op->send.data, bytes, partner, error);
    const char *inputs[2];
    inputs[op->position] = op->send.data;
    inputs[partner] = inflight->scratch;
    ost_reduce(&(ost_reduction){.scalar = ost_dtype_scalar(op->dtype).type,
                                .redop = op->redop,
                                .input_count = 2,
                                .inputs = inputs,
                                .output = op->recv.data,
                                .bytes = bytes});
    cursor->finished = true;
    return OST_OK;
}

ost_msg_algorithm ost_msg_choose_reduction(const ost_msg_library *library, const ost_op *op)
{
    const ost_type scalar = ost_dtype_scalar(op->dtype).type;
    const bool is_float = scalar == OST_FLOAT32 || scalar == OST_FLOAT64;
    /* MPI's max and min drop a NaN, and not on all members alike. */
    const bool differs =
        is_float ? op->redop == OST_MAX || op->redop == OST_MIN : op->redop == OST_AVG;
    const bool is_native = op->kind == OST_ALL_REDUCE && !differs && library->reduces &&
                           library->reduces(scalar, op->redop);
    return is_native ? all_reduce_natively : ost_msg_reduce_in_slices;
}
