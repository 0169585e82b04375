#include "backends/relay/relay.h"

#include <stdlib.h>

#include "core/call.h"
#include "core/reduce.h"
#include "core/route.h"

/* A member's letter holds its call, its flows if that is uneven, and what it sends. The answer
 * holds all that the members sent, in their order. A pair just shows each other its calls. */
enum { SHOWN, ANSWER, SHOWN_SEND, SHOWN_RECV };

struct ost_transport {
    ost_venue venue;
    bool written[2]; /* for the oldest request of each lane */
    int32_t arrivals;
    ost_letter *letters[]; /* on the first member: each member's */
};

static ost_status open_transport(const ost_venue *venue, ost_transport **opened, ost_error *error)
{
    if (!(*opened = calloc(1, sizeof **opened + (size_t)venue->size * sizeof(ost_letter *))))
        return ost_fail_memory(error);
    (*opened)->venue = *venue;
    return OST_OK;
}

static void drop_letters(ost_transport *transport)
{
    for (int32_t member = 0; member < transport->venue.size; member++) {
        free(transport->letters[member]);
        transport->letters[member] = NULL;
    }
    transport->arrivals = 0;
}

static void close_transport(ost_transport *transport, bool abort)
{
    (void)abort;
    drop_letters(transport);
    free(transport);
}

static size_t head_bytes(const ost_call *call, int32_t size)
{
    return sizeof *call + (call->flags & OST_CALL_UNEVEN ? (size_t)size * sizeof(ost_flow) : 0);
}

static ost_letter *write_call(const ost_venue *venue, const ost_request *request, int32_t to,
                              unsigned kind)
{
    const ost_op *op = &request->op;
    ost_call call = ost_call_of(op);
    /* The members have just told each other these sizes, and their flows would be most of the mail.
     */
    if (op->method == OST_ALL_GATHER_OBJECT) {
        call.flags = 0;
        call.count = 0;
    }
    const size_t head = head_bytes(&call, venue->size);
    const size_t sent = request->compare_only ? 0 : op->send.count * op->dtype.size;
    const ost_envelope envelope = {.subject = ost_token_subject(venue->token, kind),
                                   .values = {(uint64_t)venue->position}};
    ost_letter *letter = ost_letter_new(venue->members[to].rank, envelope, head + sent);
    if (!letter)
        return NULL;
    memcpy(letter->body, &call, sizeof call);
    if (head > sizeof call)
        ost_call_list_flows(op, (ost_flow *)(letter->body + sizeof call));
    ost_copy(letter->body + head, op->send.data, sent);
    return letter;
}

static bool shows_a_call(const ost_letter *letter, int32_t size)
{
    const ost_call *call = (const ost_call *)letter->body;
    return letter->body_bytes >= sizeof *call && ost_call_is_sound(call) &&
           letter->body_bytes >= head_bytes(call, size);
}

static ost_status fail_as_damaged(int32_t sender, ost_error *error)
{
    return ost_fail(error, OST_ERR_BACKEND, "the store has damaged or repeated a letter of rank %d",
                    sender);
}

static ost_shown_call read_call(const ost_letter *letter, int32_t rank)
{
    return (ost_shown_call){.rank = rank,
                            .call = (const ost_call *)letter->body,
                            .flows = (const ost_flow *)(letter->body + sizeof(ost_call))};
}

static ost_status compare_calls(const ost_transport *transport, ost_error *error)
{
    const ost_venue *venue = &transport->venue;
    ost_shown_call *calls = calloc((size_t)venue->size, sizeof *calls);
    if (!calls)
        return ost_fail_memory(error);
    for (int32_t member = 0; member < venue->size; member++)
        calls[member] = read_call(transport->letters[member], venue->members[member].rank);
    uint64_t longest;
    const ost_status status = ost_calls_compare(calls, venue->size, &longest, error);
    free(calls);
    return status;
}

/* Returns the answer's length, and writes it to `to` unless that is NULL. */
static size_t join_sent(const ost_transport *transport, char *to)
{
    size_t length = 0;
    for (int32_t member = 0; member < transport->venue.size; member++) {
        const ost_letter *letter = transport->letters[member];
        const size_t head = head_bytes((const ost_call *)letter->body, transport->venue.size);
        if (to)
            ost_copy(to + length, letter->body + head, letter->body_bytes - head);
        length += letter->body_bytes - head;
    }
    return length;
}

static ost_status deliver(const ost_request *request, const ost_letter *answer, ost_error *error)
{
    const ost_op *op = &request->op;
    if (request->compare_only || !ost_op_receives(op, op->position))
        return OST_OK;
    size_t offset = 0;
    for (int32_t member = 0; member < op->size; member++) {
        const ost_part part = ost_op_received(op, member);
        const size_t bytes = ost_op_sends(op, member) ? part.count * op->dtype.size : 0;
        if (bytes > answer->body_bytes - offset)
            return ost_fail(error, OST_ERR_MISMATCH, "the members disagree on the size");
        ost_copy(part.data, answer->body + offset, bytes);
        offset += bytes;
    }
    return OST_OK;
}

static ost_status answer_all(const ost_transport *transport, const ost_request *request,
                             ost_error *error)
{
    const ost_venue *venue = &transport->venue;
    OST_TRY(compare_calls(transport, error));
    const ost_envelope envelope = {.subject = ost_token_subject(venue->token, ANSWER)};
    ost_letter *answer = ost_letter_new(0, envelope, join_sent(transport, NULL));
    if (!answer)
        return ost_fail_memory(error);
    join_sent(transport, answer->body);
    for (int32_t member = 1; member < venue->size; member++)
        ost_office_send(venue->office, venue->members[member].rank, envelope, answer->body,
                        answer->body_bytes);
    const ost_status status = deliver(request, answer, error);
    free(answer);
    return status;
}

static ost_step lead(ost_transport *transport, const ost_request *request, ost_error *error)
{
    const ost_venue *venue = &transport->venue;
    const uint64_t subject = ost_token_subject(venue->token, SHOWN);
    /* No member can be a call ahead, as it needs the answer first. */
    for (ost_letter *letter; (letter = ost_office_take(venue->office, subject));) {
        const uint64_t member = letter->envelope.values[0];
        if (member == 0 || member >= (uint64_t)venue->size || transport->letters[member] ||
            !shows_a_call(letter, venue->size)) {
            fail_as_damaged(letter->envelope.sender, error);
            free(letter);
            return OST_STEP_FAILED;
        }
        transport->letters[member] = letter;
        transport->arrivals++;
    }
    if (transport->arrivals < venue->size - 1)
        return OST_STEP_BLOCKED;
    if (!(transport->letters[0] = write_call(venue, request, 0, SHOWN))) {
        ost_error_set(error, OST_ERR_MEMORY, "out of memory");
        return OST_STEP_FAILED;
    }
    const ost_status status = answer_all(transport, request, error);
    drop_letters(transport);
    return status == OST_OK ? OST_STEP_FINISHED : OST_STEP_FAILED;
}

static ost_status compare_transfer(const ost_venue *venue, const ost_request *request,
                                   const ost_letter *letter, ost_error *error)
{
    if (!shows_a_call(letter, venue->size))
        return fail_as_damaged(letter->envelope.sender, error);
    const ost_call call = ost_call_of(&request->op);
    const ost_shown_call own = {.rank = venue->members[venue->position].rank, .call = &call};
    const ost_shown_call other = read_call(letter, letter->envelope.sender);
    return request->op.kind == OST_SEND ? ost_transfer_compare(own, other, error)
                                        : ost_transfer_compare(other, own, error);
}

/* Writes one letter and reads one. */
static ost_step correspond(ost_transport *transport, const ost_request *request, ost_error *error)
{
    const ost_venue *venue = &transport->venue;
    const bool receives = request->op.kind == OST_RECV;
    const unsigned written = !venue->pairwise ? SHOWN : receives ? SHOWN_RECV : SHOWN_SEND;
    const unsigned read = !venue->pairwise ? ANSWER : receives ? SHOWN_SEND : SHOWN_RECV;
    if (!transport->written[receives])
        ost_office_post(venue->office, write_call(venue, request, venue->position == 0, written));
    ost_letter *letter = ost_office_take(venue->office, ost_token_subject(venue->token, read));
    transport->written[receives] = !letter;
    if (!letter)
        return OST_STEP_BLOCKED;
    const ost_status status = venue->pairwise ? compare_transfer(venue, request, letter, error)
                                              : deliver(request, letter, error);
    free(letter);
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
    return transport->venue.pairwise || transport->venue.position > 0
               ? correspond(transport, request, error)
               : lead(transport, request, error);
}

const ost_backend ost_relay_backend = {
    .name = "store",
    .always_apart = true,
    .objects_only = true,
    .open = open_transport,
    .advance = advance,
    .close = close_transport,
};
