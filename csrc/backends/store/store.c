#include "backends/store/store.h"

#include <stdlib.h>

#include "backends/store/bypass.h"
#include "comm/route.h"
#include "op/call.h"
#include "op/reduce.h"

/* A member's message holds its call, its peer counts if the call is uneven, and the data that it
 * sends. The reply holds all members' data, in their order. The two ranks of a pair only exchange
 * calls. A header's second value is a vote on the bypass, or its outcome. */
enum { TAG_CALL, TAG_REPLY, TAG_SEND, TAG_RECV };
_Static_assert((int)TAG_RECV < OST_STORE_TAG_RECALL, "the bypass needs a tag of its own");

struct ost_transport {
    ost_transport_params params;
    bool written[2];         /* for the oldest request of each lane */
    ost_oob_message *probed; /* the call of a send that no receive has taken yet */
    int32_t arrivals;
    ost_store_bypass bypass;
    ost_oob_message *messages[]; /* on the first member: each member's */
};

static ost_status open_transport(const ost_transport_params *params, ost_transport **opened,
                                 ost_error *error)
{
    if (!(*opened = calloc(1, sizeof **opened + (size_t)params->size * sizeof(ost_oob_message *))))
        return ost_fail_memory(error);
    (*opened)->params = *params;
    return OST_OK;
}

static void drop_messages(ost_transport *transport)
{
    for (int32_t member = 0; member < transport->params.size; member++) {
        free(transport->messages[member]);
        transport->messages[member] = NULL;
    }
    transport->arrivals = 0;
}

static void close_transport(ost_transport *transport, bool abort)
{
    (void)abort;
    free(transport->probed);
    drop_messages(transport);
    free(transport);
}

static size_t head_bytes(const ost_call *call, int32_t size)
{
    return sizeof *call +
           (call->flags & OST_CALL_UNEVEN ? (size_t)size * sizeof(ost_peer_counts) : 0);
}

static ost_oob_message *write_call(const ost_transport_params *params, const ost_request *request,
                                   int32_t to, unsigned kind)
{
    const ost_op *op = &request->op;
    ost_call call = ost_call_of(op);
    /* The members have just told each other these sizes, and their peer counts would be most of the
     * traffic. */
    if (op->method == OST_ALL_GATHER_OBJECT) {
        call.flags = 0;
        call.count = 0;
    }
    const size_t head = head_bytes(&call, params->size);
    const size_t sent = request->compare_only ? 0 : op->send.count * op->dtype.size;
    const ost_oob_header header = {
        .tag = ost_session_tag(params->session_id, kind),
        .values = {(uint64_t)params->position, ost_store_bypass_vote(request)}};
    ost_oob_message *message = ost_oob_message_new(params->members[to].rank, header, head + sent);
    if (!message)
        return NULL;
    memcpy(message->body, &call, sizeof call);
    if (head > sizeof call)
        ost_call_list_counts(op, (ost_peer_counts *)(message->body + sizeof call));
    ost_copy(message->body + head, op->send.data, sent);
    return message;
}

static bool holds_a_call(const ost_oob_message *message, int32_t size)
{
    const ost_call *call = (const ost_call *)message->body;
    return message->body_bytes >= sizeof *call && ost_call_is_valid(call) &&
           message->body_bytes >= head_bytes(call, size);
}

static ost_status fail_as_damaged(int32_t sender, ost_error *error)
{
    return ost_fail(error, OST_ERR_BACKEND,
                    "the store has damaged or repeated a message from rank %d", sender);
}

static ost_member_call read_call(const ost_oob_message *message, int32_t rank)
{
    return (ost_member_call){.rank = rank,
                             .call = (const ost_call *)message->body,
                             .peer_counts =
                                 (const ost_peer_counts *)(message->body + sizeof(ost_call))};
}

static ost_status compare_calls(const ost_transport *transport, ost_error *error)
{
    const ost_transport_params *params = &transport->params;
    ost_member_call *calls = calloc((size_t)params->size, sizeof *calls);
    if (!calls)
        return ost_fail_memory(error);
    for (int32_t member = 0; member < params->size; member++)
        calls[member] = read_call(transport->messages[member], params->members[member].rank);
    uint64_t longest;
    const ost_status status = ost_calls_compare(calls, params->size, &longest, error);
    free(calls);
    return status;
}

/* Returns the reply's length, and writes the reply to `to` unless that is NULL. */
static size_t concatenate_data(const ost_transport *transport, char *to)
{
    size_t length = 0;
    for (int32_t member = 0; member < transport->params.size; member++) {
        const ost_oob_message *message = transport->messages[member];
        const size_t head = head_bytes((const ost_call *)message->body, transport->params.size);
        if (to)
            ost_copy(to + length, message->body + head, message->body_bytes - head);
        length += message->body_bytes - head;
    }
    return length;
}

static ost_status deliver(const ost_request *request, const ost_oob_message *reply,
                          ost_error *error)
{
    const ost_op *op = &request->op;
    if (request->compare_only || !ost_op_receives(op, op->position))
        return OST_OK;
    size_t offset = 0;
    for (int32_t member = 0; member < op->size; member++) {
        const ost_part part = ost_op_recv_part(op, member);
        const size_t bytes = ost_op_sends(op, member) ? part.count * op->dtype.size : 0;
        if (bytes > reply->body_bytes - offset)
            return ost_fail(error, OST_ERR_MISMATCH, "the members disagree on the size");
        ost_copy(part.data, reply->body + offset, bytes);
        offset += bytes;
    }
    return OST_OK;
}

static uint64_t count_votes(const ost_transport *transport)
{
    uint64_t highest = 0;
    for (int32_t member = 0; member < transport->params.size; member++)
        if (transport->messages[member]->header.values[1] > highest)
            highest = transport->messages[member]->header.values[1];
    return highest;
}

static ost_status reply_to_all(ost_transport *transport, ost_request *request, ost_error *error)
{
    const ost_transport_params *params = &transport->params;
    OST_TRY(compare_calls(transport, error));
    const ost_oob_header header = {.tag = ost_session_tag(params->session_id, TAG_REPLY),
                                   .values[1] = count_votes(transport)};
    const bool bypasses =
        ost_store_bypass_settle(&transport->bypass, params, request, header.values[1]);
    ost_oob_message *reply =
        ost_oob_message_new(0, header, bypasses ? 0 : concatenate_data(transport, NULL));
    if (!reply)
        return ost_fail_memory(error);
    if (!bypasses)
        concatenate_data(transport, reply->body);
    for (int32_t member = 1; member < params->size; member++)
        ost_oob_send(params->oob, params->members[member].rank, header, reply->body,
                     reply->body_bytes);
    const ost_status status = bypasses ? OST_OK : deliver(request, reply, error);
    free(reply);
    return status;
}

/* For the first member of a collective: waits for every member's call, and then replies to all. */
static ost_step advance_as_root(ost_transport *transport, ost_request *request, ost_error *error)
{
    const ost_transport_params *params = &transport->params;
    const uint64_t tag = ost_session_tag(params->session_id, TAG_CALL);
    /* No member can be a call ahead, as it needs the reply first. */
    for (ost_oob_message *message; (message = ost_oob_take(params->oob, tag));) {
        const uint64_t member = message->header.values[0];
        if (member == 0 || member >= (uint64_t)params->size || transport->messages[member] ||
            !holds_a_call(message, params->size)) {
            fail_as_damaged(message->header.sender, error);
            free(message);
            return OST_STEP_FAILED;
        }
        transport->messages[member] = message;
        transport->arrivals++;
    }
    if (transport->arrivals < params->size - 1)
        return OST_STEP_BLOCKED;
    if (!(transport->messages[0] = write_call(params, request, 0, TAG_CALL))) {
        ost_error_set(error, OST_ERR_MEMORY, "out of memory");
        return OST_STEP_FAILED;
    }
    const ost_status status = reply_to_all(transport, request, error);
    drop_messages(transport);
    if (status != OST_OK)
        return OST_STEP_FAILED;
    return transport->bypass.is_agreed ? OST_STEP_ADVANCED : OST_STEP_FINISHED;
}

static ost_status compare_transfer(const ost_transport_params *params, const ost_request *request,
                                   const ost_oob_message *message, ost_error *error)
{
    if (!holds_a_call(message, params->size))
        return fail_as_damaged(message->header.sender, error);
    const ost_call call = ost_call_of(&request->op);
    const ost_member_call own = {.rank = params->members[params->position].rank, .call = &call};
    const ost_member_call other = read_call(message, message->header.sender);
    return request->op.kind == OST_SEND ? ost_transfer_compare(own, other, error)
                                        : ost_transfer_compare(other, own, error);
}

/* For the other members, and for both ranks of a pair: sends one message and receives one. */
static ost_step advance_as_peer(ost_transport *transport, ost_request *request, ost_error *error)
{
    const ost_transport_params *params = &transport->params;
    const bool receives = request->op.kind == OST_RECV;
    const unsigned written = !params->pairwise ? TAG_CALL : receives ? TAG_RECV : TAG_SEND;
    const unsigned read = !params->pairwise ? TAG_REPLY : receives ? TAG_SEND : TAG_RECV;
    if (!transport->written[receives])
        ost_oob_post(params->oob, write_call(params, request, params->position == 0, written));
    ost_oob_message *message =
        receives && transport->probed
            ? transport->probed
            : ost_oob_take(params->oob, ost_session_tag(params->session_id, read));
    if (receives)
        transport->probed = NULL;
    transport->written[receives] = !message;
    if (!message)
        return OST_STEP_BLOCKED;
    if (!params->pairwise &&
        ost_store_bypass_settle(&transport->bypass, params, request, message->header.values[1])) {
        free(message);
        return OST_STEP_ADVANCED;
    }
    const ost_status status = params->pairwise ? compare_transfer(params, request, message, error)
                                               : deliver(request, message, error);
    free(message);
    return status == OST_OK ? OST_STEP_FINISHED : OST_STEP_FAILED;
}

static ost_step advance(ost_transport *transport, ost_request *request, ost_error *error)
{
    if (request->op.kind == OST_CONNECT)
        return OST_STEP_FINISHED;
    if (ost_op_has_tensors(&request->op) && !request->compare_only) {
        ost_route_refuse_tensors(request->comm->job, error);
        return OST_STEP_FAILED;
    }
    const ost_step step = ost_store_bypass_advance(&transport->bypass, &transport->params, request);
    if (step != OST_STEP_ADVANCED)
        return step;
    return transport->params.pairwise || transport->params.position > 0
               ? advance_as_peer(transport, request, error)
               : advance_as_root(transport, request, error);
}

static bool has_message(ost_transport *transport)
{
    const ost_transport_params *params = &transport->params;
    if (!transport->probed)
        transport->probed =
            ost_oob_take(params->oob, ost_session_tag(params->session_id, TAG_SEND));
    return transport->probed != NULL;
}

const ost_backend ost_store_backend = {
    .name = "store",
    .needs_oob = true,
    .objects_only = true,
    .open = open_transport,
    .advance = advance,
    .has_message = has_message,
    .close = close_transport,
};
