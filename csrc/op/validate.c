#include "op/validate.h"

#include <inttypes.h>
#include <stdio.h>

#include "op/aliasing.h"
#include "op/shape_code.h"

#define refuse(error, ...) ost_fail(error, OST_ERR_VALUE, __VA_ARGS__)
#define SHAPE_OF(tensor) ost_shape_name(ost_tensor_shape(tensor)).text

ost_name ost_buffer_name(const ost_buffer *buffer, size_t index)
{
    ost_name name;
    if (buffer->is_list)
        snprintf(name.text, sizeof name.text, "%s[%zu]", buffer->name, index);
    else
        snprintf(name.text, sizeof name.text, "%s", buffer->name);
    return name;
}

static ost_status check_counts(const ost_buffer *buffer, int32_t size, ost_error *error)
{
    for (int32_t member = 0; buffer->counts && member < size; member++)
        if (buffer->counts[member] < 0)
            return refuse(error, "%s[%d] is %" PRId64 ", but a count cannot be negative",
                          buffer->counts_name, member, buffer->counts[member]);
    return OST_OK;
}

static bool can_share_device(int32_t a, int32_t b)
{
    return a == b || (a != OST_CPU && b != OST_CPU && (a < 0 || b < 0));
}

/* Checks each tensor by itself and against the type and device of the call's first one. */
/* A kernel that reads a misaligned number takes the whole CUDA context down. */
static ost_status check_alignment(const ost_buffer *buffer, size_t index, ost_error *error)
{
    const ost_tensor *tensor = &buffer->tensors[index];
    const unsigned needed = ost_dtype_scalar(tensor->dtype).size;
    if (needed < 2 || tensor->count == 0 || (uintptr_t)tensor->data % needed == 0)
        return OST_OK;
    return refuse(error,
                  "%s is not aligned to %u bytes, as a reduction on a GPU needs; pass a copy",
                  ost_buffer_name(buffer, index).text, needed);
}

static ost_status check_tensors(const ost_buffer *buffer, bool written, const ost_buffer *first,
                                ost_op *op, ost_error *error)
{
    for (size_t i = 0; buffer->tensors && i < buffer->length; i++) {
        const ost_tensor *tensor = &buffer->tensors[i];
        if (!tensor->contiguous)
            return refuse(error, "%s, of shape %s, is not C-contiguous; pass a contiguous copy",
                          ost_buffer_name(buffer, i).text, SHAPE_OF(tensor));
        if (written && tensor->readonly)
            return refuse(error, "%s is read-only, but this call writes to it",
                          ost_buffer_name(buffer, i).text);
        if (!tensor->data && tensor->count)
            return refuse(error, "%s, of shape %s, has no memory behind it",
                          ost_buffer_name(buffer, i).text, SHAPE_OF(tensor));
        if (!ost_dtype_equal(tensor->dtype, op->dtype))
            return refuse(error, "%s is %s, but %s is %s", ost_buffer_name(buffer, i).text,
                          ost_dtype_name(tensor->dtype).text, ost_buffer_name(first, 0).text,
                          ost_dtype_name(op->dtype).text);
        if (!can_share_device(tensor->device, op->device))
            return refuse(error, "%s is on %s, but the tensors before it are on %s",
                          ost_buffer_name(buffer, i).text, ost_device_name(tensor->device).text,
                          ost_device_name(op->device).text);
        if (tensor->device >= 0 && ost_rules[op->kind].reduces)
            OST_TRY(check_alignment(buffer, i, error));
        if (tensor->device >= 0)
            op->device = tensor->device;
    }
    return OST_OK;
}

static ost_status take_whole(const ost_args *args, const ost_buffer *buffer, bool sliced,
                             ost_span *span, ost_error *error)
{
    const ost_tensor *tensor = buffer->tensors;
    *span = (ost_span){.data = tensor->data, .count = tensor->count};
    if (!sliced)
        return OST_OK;
    if (args->slices < 1 || args->slice < 0 || args->slice >= args->slices)
        return refuse(error,
                      "num is %" PRId64 " and id is %" PRId64 ", but 0 <= id < num must hold",
                      args->slices, args->slice);
    if (tensor->count % (size_t)args->slices)
        return refuse(error, "%s has %zu elements, which do not make %" PRId64 " equal slices",
                      buffer->name, tensor->count, args->slices);
    span->count /= (size_t)args->slices;
    if (span->count)
        span->data += (size_t)args->slice * span->count * tensor->dtype.size;
    return OST_OK;
}

static ost_status take_list(const ost_buffer *buffer, ost_span *span, ost_error *error)
{
    for (size_t i = 0; i < buffer->length; i++) {
        const ost_tensor *tensor = &buffer->tensors[i];
        if (buffer->counts && buffer->counts[i] != ost_shape_rows(ost_tensor_shape(tensor)))
            return refuse(error, "%s[%zu] is %" PRId64 " rows, but %s has shape %s",
                          buffer->counts_name, i, buffer->counts[i],
                          ost_buffer_name(buffer, i).text, SHAPE_OF(tensor));
        buffer->parts[i] = (ost_part){tensor->data, tensor->count};
    }
    *span = (ost_span){.parts = buffer->parts};
    return OST_OK;
}

static ost_status cut_by_counts(const ost_buffer *buffer, int32_t size, size_t row, ost_span *span,
                                ost_error *error)
{
    const ost_tensor *tensor = buffer->tensors;
    size_t rows = 0, needed;
    bool overflow = false;
    for (int32_t i = 0; i < size; i++)
        overflow |= __builtin_add_overflow(rows, (size_t)buffer->counts[i], &rows);
    if (overflow || __builtin_mul_overflow(rows, row, &needed))
        return refuse(error, "%s add up to more than any tensor holds", buffer->counts_name);
    if (needed != tensor->count)
        return refuse(error, "%s has %zu elements, but %s need %zu (%zu rows of %zu)", buffer->name,
                      tensor->count, buffer->counts_name, needed, rows, row);
    char *data = tensor->data;
    for (int32_t i = 0; i < size; i++) {
        buffer->parts[i] = (ost_part){data, (size_t)buffer->counts[i] * row};
        if (buffer->parts[i].count)
            data += buffer->parts[i].count * tensor->dtype.size;
    }
    *span = (ost_span){.parts = buffer->parts};
    return OST_OK;
}

/* Whether a buffer of the right size holds parts shaped like `part` along dimension 0. */
static bool joins(ost_shape whole, ost_shape part, int32_t size)
{
    return whole.ndim <= 1 || ost_shape_equal(ost_shape_row(whole), ost_shape_row(part)) ||
           (ost_shape_rows(whole) == size && ost_shape_equal(ost_shape_row(whole), part));
}

static ost_status refuse_join(const ost_buffer *buffer, const ost_buffer *other, ost_error *error)
{
    return refuse(error,
                  "%s has shape %s and %s has shape %s, but parts join along dimension 0: a buffer "
                  "of all parts is 1-D, (all rows, *rest) or (members, *part.shape)",
                  buffer->name, SHAPE_OF(buffer->tensors), other->name, SHAPE_OF(other->tensors));
}

/* Cuts `buffer` into one part per member, where `own` is this rank's part as the call's other
 * side has it. */
static ost_status take_parts(const ost_args *args, const ost_buffer *buffer, const ost_buffer *own,
                             size_t own_count, ost_span *span, ost_error *error)
{
    if (buffer->is_list)
        return take_list(buffer, span, error);
    const ost_tensor *tensor = buffer->tensors;
    const ost_shape part = ost_tensor_shape(own->tensors);
    if (buffer->counts) {
        if (buffer->counts[args->position] != ost_shape_rows(part))
            return refuse(error, "%s[%d] is %" PRId64 " rows, but this rank's %s has shape %s",
                          buffer->counts_name, args->position, buffer->counts[args->position],
                          own->name, SHAPE_OF(own->tensors));
        OST_TRY(
            cut_by_counts(buffer, args->size, ost_shape_count(ost_shape_row(part)), span, error));
    } else {
        size_t needed;
        if (__builtin_mul_overflow(own_count, (size_t)args->size, &needed) ||
            tensor->count != needed)
            return refuse(error, "%s has %zu elements, but needs %zu (%d members x %zu)",
                          buffer->name, tensor->count, needed, args->size, own_count);
        *span = (ost_span){.data = tensor->data, .count = own_count};
    }
    /* A slice is flat, so it fits a buffer of any shape. */
    if (!ost_rules[args->method].send.sliced && !joins(ost_tensor_shape(tensor), part, args->size))
        return refuse_join(buffer, own, error);
    return OST_OK;
}

/* Cuts a side of an all-to-all, which has only its own shape to go by. */
static ost_status take_exchanged(const ost_buffer *buffer, int32_t size, ost_span *span,
                                 ost_error *error)
{
    if (buffer->is_list)
        return take_list(buffer, span, error);
    const ost_tensor *tensor = buffer->tensors;
    const ost_shape shape = ost_tensor_shape(tensor);
    if (buffer->counts)
        return cut_by_counts(buffer, size, ost_shape_count(ost_shape_row(shape)), span, error);
    if (ost_shape_rows(shape) % size)
        return refuse(error, "%s has shape %s, whose rows do not make %d equal parts; give counts",
                      buffer->name, SHAPE_OF(tensor), size);
    *span = (ost_span){.data = tensor->data, .count = tensor->count / (size_t)size};
    return OST_OK;
}

/* Whether the parts of `whole` are what `stacked`, of shape (members, *part.shape), holds. */
static bool stacks(ost_shape stacked, ost_shape whole, int32_t size)
{
    return ost_shape_rows(stacked) == size && joins(whole, ost_shape_row(stacked), size);
}

static ost_status take_all_to_all(const ost_args *args, ost_op *op, ost_error *error)
{
    const ost_buffer *send = &args->send, *recv = &args->recv;
    if (!send->counts != !recv->counts)
        return refuse(error, "give both %s and %s, or neither", send->counts_name,
                      recv->counts_name);
    OST_TRY(take_exchanged(send, args->size, &op->send, error));
    OST_TRY(take_exchanged(recv, args->size, &op->recv, error));
    if (send->is_list || recv->is_list)
        return OST_OK;
    const ost_shape in = ost_tensor_shape(send->tensors), out = ost_tensor_shape(recv->tensors);
    if (in.ndim <= 1 || out.ndim <= 1 || ost_shape_equal(ost_shape_row(in), ost_shape_row(out)) ||
        stacks(in, out, args->size) || stacks(out, in, args->size))
        return OST_OK;
    return refuse_join(recv, send, error);
}

static ost_status take_spans(const ost_args *args, ost_op *op, ost_error *error)
{
    const ost_rule *rule = &ost_rules[args->method];
    const ost_buffer *send = &args->send, *recv = &args->recv;
    if (send->tensors && !rule->send.parted)
        OST_TRY(take_whole(args, send, rule->send.sliced, &op->send, error));
    if (recv->tensors && !rule->recv.parted)
        OST_TRY(take_whole(args, recv, rule->recv.sliced, &op->recv, error));
    if (!send->tensors || !recv->tensors)
        return OST_OK;
    if (rule->send.parted && rule->recv.parted)
        return take_all_to_all(args, op, error);
    if (rule->send.parted)
        return take_parts(args, send, recv, op->recv.count, &op->send, error);
    if (rule->recv.parted)
        return take_parts(args, recv, send, op->send.count, &op->recv, error);
    return OST_OK;
}

static ost_status check_own_part(const ost_args *args, const ost_op *op, ost_error *error)
{
    const size_t sent = ost_op_send_part(op, op->position).count;
    const size_t received = ost_op_recv_part(op, op->position).count;
    if (sent == received)
        return OST_OK;
    const ost_rule *rule = &ost_rules[op->kind];
    return refuse(error, "%s%s has %zu elements, but %s%s has %zu",
                  rule->recv.parted ? "this rank's part of " : "", args->recv.name, received,
                  rule->send.parted ? "this rank's part of " : "", args->send.name, sent);
}

/* Wrong splits are seldom wrong on one rank alone. The comparison of the members' calls is sure to
 * fail, and it tells every member and names a pair. A refusal here would leave the others
 * waiting. */
static bool leaves_own_part_to_members(const ost_args *args, const ost_op *op)
{
    return args->send.counts && args->recv.counts && op->size > 1 &&
           (op->device == OST_CPU ? args->compared_on_cpu : args->compared_on_device) &&
           ost_op_send_part(op, op->position).count != ost_op_recv_part(op, op->position).count;
}

static bool has_uneven_parts(const ost_span *span, const ost_op *op)
{
    for (int32_t member = 0; span->parts && member < op->size; member++)
        if (span->parts[member].count != span->parts[op->position].count)
            return true;
    return false;
}

/* The tensor that is, or holds, this rank's own part of a side. */
static const ost_tensor *own_tensor(const ost_buffer *buffer, int32_t position)
{
    return &buffer->tensors[buffer->is_list ? position : 0];
}

static bool has_mixed_shapes(const ost_buffer *buffer)
{
    for (size_t i = 1; buffer->is_list && i < buffer->length; i++)
        if (ost_shape_code(&buffer->tensors[i]) != ost_shape_code(buffer->tensors))
            return true;
    return false;
}

/* For a call with an input and an output of its own. */
static ost_status take_shapes(const ost_args *args, ost_op *op, ost_error *error)
{
    const ost_rule *rule = &ost_rules[op->kind];
    const ost_tensor *sent = own_tensor(&args->send, op->position);
    const ost_tensor *received = own_tensor(&args->recv, op->position);
    const bool sends_joined = rule->send.parted && !args->send.is_list;
    const bool receives_joined = rule->recv.parted && !args->recv.is_list;
    /* The shape of a buffer of all parts is used only if the call has no other buffer. Its rows are
     * those of a part. */
    const uint32_t sent_code = sends_joined && !receives_joined ? 0 : ost_shape_code(sent);
    const uint32_t received_code = receives_joined ? 0 : ost_shape_code(received);
    if (sent->count == received->count && ost_shape_codes_conflict(sent_code, received_code))
        return refuse(error, "%s has shape %s, but %s has shape %s",
                      ost_buffer_name(&args->recv, (size_t)op->position).text, SHAPE_OF(received),
                      ost_buffer_name(&args->send, (size_t)op->position).text, SHAPE_OF(sent));
    op->shape = sent_code ? sent_code : received_code;
    op->mixed_shapes = has_mixed_shapes(&args->send) || has_mixed_shapes(&args->recv);
    return OST_OK;
}

ost_status ost_validate(const ost_args *args, ost_op *op, ost_error *error)
{
    const ost_rule *rule = &ost_rules[args->method];
    const bool has_root = rule->rooted || rule->pairwise;
    if (has_root && (args->root < 0 || args->root >= args->size))
        return refuse(error,
                      "%s is %" PRId64 ", but it is a position in the group, from 0 to %d, "
                      "not a global rank",
                      rule->rooted ? "root" : "peer", args->root, args->size - 1);
    *op = (ost_op){.kind = rule->carried_as,
                   .method = args->method,
                   .redop = rule->reduces ? args->redop : OST_SUM,
                   .size = args->size,
                   .position = args->position,
                   .root = has_root ? (int32_t)args->root : 0,
                   .device = OST_CPU};
    const ost_buffer *first = args->send.tensors ? &args->send : &args->recv;
    if (!first->tensors)
        return OST_OK;
    OST_TRY(check_counts(&args->send, args->size, error));
    OST_TRY(check_counts(&args->recv, args->size, error));
    op->dtype = first->tensors->dtype;
    op->device = first->tensors->device;
    OST_TRY(check_tensors(&args->send, false, first, op, error));
    OST_TRY(check_tensors(&args->recv, true, first, op, error));
    if (rule->reduces &&
        (op->device == OST_CPU || !ost_dtype_reduces_only_on_devices(op->dtype, op->redop)))
        OST_TRY(ost_dtype_check_reduction(op->dtype, op->redop, error));
    OST_TRY(take_spans(args, op, error));
    const bool is_flat = rule->send.sliced || rule->recv.sliced;
    if (!args->send.tensors || !args->recv.tensors || args->send.tensors == args->recv.tensors) {
        op->shape = is_flat ? 0 : ost_shape_code(first->tensors);
        return OST_OK;
    }
    if (!is_flat)
        OST_TRY(take_shapes(args, op, error));
    const bool defers = leaves_own_part_to_members(args, op);
    if (!defers)
        OST_TRY(check_own_part(args, op, error));
    op->uneven = defers || has_uneven_parts(&op->send, op) || has_uneven_parts(&op->recv, op);
    return ost_aliasing_check(&(const ost_op *){op}, 1, error);
}
