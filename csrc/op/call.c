#include "op/call.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/hash.h"
#include "op/blame.h"
#include "op/shape_code.h"

/* The fields, in the order in which a difference is reported: a later field means nothing if an
 * earlier one differs. */
typedef enum { OPERATION, MEMORY, TYPE, ROOT, REDUCTION, SIZE, SHAPE } field;

static const char *const FIELD_NAMES[] = {
    [OPERATION] = "operation", [MEMORY] = "device",       [TYPE] = "element type (dtype)",
    [ROOT] = "root",           [REDUCTION] = "reduction", [SIZE] = "size",
    [SHAPE] = "shape",
};

enum { VALUES_SHOWN = 6 };

static ost_dtype dtype_of(const ost_call *call)
{
    return (ost_dtype){.type = call->type, .size = call->element_size, .tag = call->type_tag};
}

void ost_call_describe(const ost_call *call, char *text, size_t capacity)
{
    const ost_rule *rule = &ost_rules[call->method];
    ost_text_append(text, capacity, "%s(", rule->name);
    const char *separator = "";
    if (call->element_size != 0 && call->method != OST_BARRIER &&
        call->method != OST_BROADCAST_OBJECT && call->method != OST_ALL_GATHER_OBJECT) {
        if (call->flags & OST_CALL_UNEVEN)
            ost_text_append(text, capacity, "uneven parts of ");
        else
            ost_text_append(text, capacity, "%s%" PRIu64 " x ",
                            rule->send.parted || rule->recv.parted ? "parts of " : "",
                            (uint64_t)call->count);
        ost_text_append(text, capacity, "%s", ost_dtype_name(dtype_of(call)).text);
        separator = ", ";
    }
    if (rule->reduces)
        ost_text_append(text, capacity, ", %s", ost_redop_name(call->redop));
    if (rule->pairwise && call->root == OST_ANY_SOURCE)
        ost_text_append(text, capacity, "%speer=any", separator);
    else if (rule->rooted || rule->pairwise)
        ost_text_append(text, capacity, "%s%s=%d", separator, rule->rooted ? "root" : "peer",
                        call->root);
    ost_text_append(text, capacity, ")");
}

void ost_op_describe(const ost_op *op, char *text, size_t capacity)
{
    const ost_call call = ost_call_as_made(op);
    ost_call_describe(&call, text, capacity);
}

/* One field of the members' calls. */
typedef struct {
    const ost_member_call *calls;
    int32_t size;
    field on;
    uint32_t ndim; /* for shapes: only members with so many dimensions take part */
} column;

static uint64_t value_of(const ost_call *call, field of)
{
    switch (of) {
    case OPERATION:
        return call->method;
    case MEMORY:
        return call->flags & OST_CALL_ON_DEVICE;
    case TYPE:
        return ost_hash_mix((uint64_t)call->element_size << 32U | call->type_tag) + call->type;
    case ROOT:
        return (uint32_t)call->root;
    case REDUCTION:
        return call->redop;
    case SIZE:
        return call->count;
    default:
        return call->shape;
    }
}

static ost_vote vote_of(const void *context, int32_t member)
{
    const column *of = context;
    const ost_member_call *shown = &of->calls[member];
    const bool is_exempt = of->on == SHAPE && ost_shape_code_ndim(shown->call->shape) != of->ndim;
    return (ost_vote){is_exempt ? -1 : shown->rank, value_of(shown->call, of->on)};
}

static bool is_unanimous(const column *votes)
{
    ost_vote first = {.rank = -1};
    for (int32_t member = 0; member < votes->size; member++) {
        const ost_vote vote = vote_of(votes, member);
        if (first.rank < 0)
            first = vote;
        else if (vote.rank >= 0 && vote.value != first.value)
            return false;
    }
    return true;
}

static void append_value(const ost_call *call, field of, ost_error *error)
{
    switch (of) {
    case OPERATION:
        ost_error_append(error, "called %s", ost_rules[call->method].name);
        break;
    case MEMORY:
        ost_error_append(error, "passed %s memory",
                         call->flags & OST_CALL_ON_DEVICE ? "CUDA" : "host");
        break;
    case TYPE:
        ost_error_append(error, "passed %s", ost_dtype_name(dtype_of(call)).text);
        break;
    case ROOT:
        ost_error_append(error, "passed root=%d", call->root);
        break;
    case REDUCTION:
        ost_error_append(error, "passed op=%s", ost_redop_name(call->redop));
        break;
    case SIZE:
        ost_error_append(error, "passed %" PRIu64 " elements", (uint64_t)call->count);
        break;
    default:
        ost_error_append(error, "passed %s", ost_shape_code_name(call->shape, call->count).text);
    }
}

/* Sets the culprits to those who agree with `member`. False if it is not the first of them. */
static bool list_agreeing_ranks(const column *votes, int32_t member, ost_error *error)
{
    const ost_vote own = vote_of(votes, member);
    error->culprit_count = 0;
    for (int32_t other = 0; own.rank >= 0 && other < votes->size; other++) {
        const ost_vote vote = vote_of(votes, other);
        if (vote.rank < 0 || vote.value != own.value)
            continue;
        if (other < member)
            return false;
        ost_error_blame(error, vote.rank);
    }
    return own.rank >= 0;
}

static ost_status compare_column(const column *votes, ost_error *error)
{
    if (is_unanimous(votes))
        return OST_OK;
    ost_error_set(error, OST_ERR_MISMATCH, "the members disagree on the %s",
                  FIELD_NAMES[votes->on]);
    for (int32_t member = 0, values_seen = 0; member < votes->size && values_seen < VALUES_SHOWN;
         member++) {
        if (!list_agreeing_ranks(votes, member, error))
            continue;
        ost_error_append(error, values_seen++ == 0 ? ": " : "; ");
        ost_error_append_culprits(error);
        ost_error_append(error, " ");
        append_value(votes->calls[member].call, votes->on, error);
    }
    ost_blame_minority(votes->size, vote_of, votes, error);
    return OST_ERR_MISMATCH;
}

static ost_status compare_shapes(const ost_member_call *calls, int32_t size, ost_error *error)
{
    uint32_t compared = 0;
    for (int32_t member = 0; member < size; member++) {
        const uint32_t ndim = ost_shape_code_ndim(calls[member].call->shape);
        if (!(compared >> ndim & 1U))
            OST_TRY(compare_column(&(column){calls, size, SHAPE, ndim}, error));
        compared |= 1U << ndim;
    }
    return OST_OK;
}

static ost_status fail_on_counts(int32_t sender, uint64_t sent, int32_t receiver, uint64_t expected,
                                 ost_error *error)
{
    ost_error_set(error, OST_ERR_MISMATCH,
                  "the members disagree on the size: rank %d sends %" PRIu64
                  " elements to rank %d, which expects %" PRIu64,
                  sender, sent, receiver, expected);
    ost_error_blame(error, sender);
    ost_error_blame(error, receiver);
    ost_error_sort_culprits(error);
    return OST_ERR_MISMATCH;
}

static ost_peer_counts flow_with(const ost_member_call *shown, int32_t member)
{
    if (shown->call->flags & OST_CALL_UNEVEN)
        return shown->peer_counts[member];
    return (ost_peer_counts){shown->call->count, shown->call->count};
}

static ost_status compare_peer_counts(const ost_member_call *calls, int32_t size, uint64_t *longest,
                                      ost_error *error)
{
    const ost_rule *rule = &ost_rules[calls->call->method];
    *longest = 0;
    for (int32_t from = 0; from < size; from++) {
        if (!ost_takes_part(rule->send, from, calls->call->root))
            continue;
        for (int32_t to = 0; to < size; to++) {
            if (!ost_takes_part(rule->recv, to, calls->call->root))
                continue;
            const uint64_t sent = flow_with(&calls[from], to).sent;
            const uint64_t expected = flow_with(&calls[to], from).expected;
            if (sent != expected)
                return fail_on_counts(calls[from].rank, sent, calls[to].rank, expected, error);
            *longest = sent > *longest ? sent : *longest;
        }
    }
    return OST_OK;
}

void ost_call_list_counts(const ost_op *op, ost_peer_counts *peer_counts)
{
    for (int32_t member = 0; member < op->size; member++)
        peer_counts[member] = (ost_peer_counts){.sent = ost_op_send_part(op, member).count,
                                                .expected = ost_op_recv_part(op, member).count};
}

ost_status ost_calls_compare(const ost_member_call *calls, int32_t size, uint64_t *longest,
                             ost_error *error)
{
    unsigned flags = 0;
    for (int32_t member = 0; member < size; member++)
        flags |= calls[member].call->flags;
    const bool uneven = flags & OST_CALL_UNEVEN;
    for (field on = OPERATION; on <= (uneven ? REDUCTION : SIZE); on++)
        OST_TRY(compare_column(&(column){.calls = calls, .size = size, .on = on}, error));
    if (!(flags & OST_CALL_IRREGULAR))
        OST_TRY(compare_shapes(calls, size, error));
    if (!longest)
        return OST_OK;
    *longest = calls->call->count;
    return uneven ? compare_peer_counts(calls, size, longest, error) : OST_OK;
}

ost_status ost_transfer_compare(ost_member_call send, ost_member_call recv, ost_error *error)
{
    if (ost_call_equal(send.call, recv.call))
        return OST_OK;
    const ost_member_call pair[] = {send, recv};
    ost_status status = compare_column(&(column){.calls = pair, .size = 2, .on = MEMORY}, error);
    if (status == OST_OK)
        status = compare_column(&(column){.calls = pair, .size = 2, .on = TYPE}, error);
    if (status == OST_OK && send.call->count != recv.call->count)
        return fail_on_counts(send.rank, send.call->count, recv.rank, recv.call->count, error);
    if (status == OST_OK)
        status = compare_shapes(pair, 2, error);
    if (status != OST_OK)
        ost_error_sort_culprits(error);
    return status;
}
