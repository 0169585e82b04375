#include "bootstrap/oob_thread.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "bootstrap/oob_state.h"

static const int64_t SHORTEST_PAUSE = 200 * OST_MICROSECOND;
enum { ROUNDS_PER_CLAIM_CHECK = 10 };

_Static_assert(offsetof(ost_oob_message, body) ==
                   offsetof(ost_oob_message, header) + sizeof(ost_oob_header),
               "a message is sent without a copy");

/* The pause grows with the time that the channel has been idle. */
static int64_t pause_after(const ost_oob *oob, int64_t idle)
{
    const int64_t pause = SHORTEST_PAUSE + idle / 4, most = ost_oob_latency(oob);
    return pause < most ? pause : most;
}

static ost_status fail_as_claimed_twice(int32_t rank, ost_error *error)
{
    return ost_fail(error, OST_ERR_BACKEND,
                    "two processes claim rank %d of this job; give each process its own rank, and "
                    "each job its own ORTHOSTRAT_STORE",
                    rank);
}

static void redirect(ost_oob_peer *peer, uint64_t address)
{
    if (address == peer->address)
        return;
    peer->address = address;
    peer->unsent = peer->held.first;
}

static ost_status fail_as_unreadable(ost_error *error)
{
    return ost_fail(error, OST_ERR_BACKEND,
                    "a peer runs a version of orthostrat that this one cannot talk to");
}

static ost_status check_header(ost_oob *oob, const ost_oob_header *header, ost_error *error)
{
    const ost_oob_settings *own = &oob->settings;
    if (header->protocol != OST_OOB_PROTOCOL)
        return fail_as_unreadable(error);
    if (header->job_size == own->size && header->sender >= 0 && header->sender < own->size)
        return OST_OK;
    oob->wrong_size = *header;
    return ost_fail(error, OST_ERR_BACKEND,
                    "rank %d was told that the job has %d ranks, and rank %d that it has %d",
                    header->sender, header->job_size, own->rank, own->size);
}

/* Any message shows that peer the same disagreement. Without one it would wait for an answer. */
static void answer_wrong_size(const ost_oob *oob, ost_store_transport *transport)
{
    ost_oob_header hello = {.type = OST_OOB_HELLO};
    ost_oob_fill_header(oob, &hello);
    if (oob->wrong_size.address)
        transport->post(transport, oob->wrong_size.sender, oob->wrong_size.address, &hello,
                        sizeof hello, &(ost_error){0});
}

static void send_root_cause(ost_oob *oob, int32_t recipient, bool queries_remote)
{
    ost_root_cause root_cause;
    oob->settings.find_root_cause(oob, &oob->settings, queries_remote, &root_cause);
    ost_oob_send(oob, recipient, (ost_oob_header){.type = OST_OOB_ROOT_CAUSE}, &root_cause,
                 sizeof root_cause);
}

static void answer_probe(ost_oob *oob, const ost_oob_header *probe)
{
    const uint64_t number = probe->values[1] / 2, lane = probe->values[1] % 2;
    ost_oob_header reply = {.tag = probe->values[0], .values[1] = probe->values[2]};
    ost_excerpt excerpt;
    size_t body_bytes = 0;
    pthread_mutex_lock(&oob->lock);
    for (ost_progress_counters *each = oob->counters; each; each = each->next) {
        if (each->tag == probe->tag) {
            const uint64_t awaiting_order = each->awaiting_order;
            reply.values[0] = awaiting_order ? awaiting_order : 1 + each->calls[lane];
            each->asked_at = ost_now();
            const ost_history *history = each->histories[lane];
            body_bytes = history ? sizeof excerpt : 0;
            if (history)
                ost_history_read(history, number, oob->settings.rank, lane, &excerpt);
        }
    }
    pthread_mutex_unlock(&oob->lock);
    if (reply.values[0] <= number)
        send_root_cause(oob, probe->sender, false);
    ost_oob_send(oob, probe->sender, reply, &excerpt, body_bytes);
}

static bool has_valid_culprits(const int32_t *ranks, int32_t count, int32_t most, int32_t job_size)
{
    bool is_valid = count >= 0 && count <= most;
    for (int32_t i = 0; is_valid && i < count; i++)
        is_valid = ranks[i] >= 0 && ranks[i] < job_size;
    return is_valid;
}

/* A store may hand back anything, and these bodies are used as they are. */
static bool has_valid_body(const ost_oob_message *message, int32_t job_size)
{
    const char *body = message->body;
    if (message->header.type == OST_OOB_ROOT_CAUSE) {
        const ost_root_cause *root_cause = (const ost_root_cause *)body;
        return message->body_bytes == sizeof *root_cause &&
               has_valid_culprits(root_cause->culprits, root_cause->culprit_count, OST_LISTED_RANKS,
                                  job_size) &&
               memchr(root_cause->description, 0, sizeof root_cause->description) &&
               memchr(root_cause->strategy_text, 0, sizeof root_cause->strategy_text);
    }
    const ost_error *cause = (const ost_error *)body;
    return message->header.type != OST_OOB_FAILURE ||
           (message->body_bytes == sizeof *cause && cause->status > OST_OK &&
            cause->status <= OST_ERR_INTERRUPTED &&
            has_valid_culprits(cause->culprits, cause->culprit_count, OST_MAX_CULPRITS, job_size) &&
            memchr(cause->message, 0, sizeof cause->message));
}

/* Needs the lock. A root cause only improves a message, so it is dropped if memory is short. */
static void keep_root_cause(ost_oob_peer *peer, const ost_oob_message *message)
{
    if (!peer->root_cause && !(peer->root_cause = malloc(sizeof *peer->root_cause)))
        return;
    memcpy(peer->root_cause, message->body, sizeof *peer->root_cause);
    peer->root_cause_at = ost_now();
}

/* Needs the lock. Takes over `message`. */
static ost_status dispatch(ost_oob *oob, ost_oob_message *message, ost_error *error)
{
    const ost_oob_header header = message->header;
    ost_oob_peer *peer = ost_oob_find_or_add_peer(oob, header.sender);
    const bool is_double = peer && peer->heard && peer->address != header.address;
    if (header.type == OST_OOB_ROOT_CAUSE && peer && !is_double)
        keep_root_cause(peer, message);
    if (header.type == OST_OOB_DATA && !is_double)
        ost_oob_queue_push(&oob->inbox[header.tag % OST_OOB_BUCKETS], message);
    else
        free(message);
    if (!peer)
        return ost_fail_memory(error);
    if (is_double)
        return fail_as_claimed_twice(header.sender, error);
    const bool is_new = !peer->heard;
    redirect(peer, header.address);
    peer->heard = true;
    peer->host = header.host;
    peer->left |= header.type == OST_OOB_DISCONNECT;
    if (is_new && !peer->busy && header.type != OST_OOB_PROBE)
        ost_oob_enqueue(
            oob, ost_oob_message_new(peer->rank, (ost_oob_header){.type = OST_OOB_HELLO}, 0));
    return OST_OK;
}

/* A rank that has left may be in its next job already. It keeps those messages until this rank's
 * next job answers. */
static bool is_for_next_job(ost_oob *oob, const ost_oob_header *header)
{
    pthread_mutex_lock(&oob->lock);
    const ost_oob_peer *peer = ost_oob_find_or_add_peer(oob, header->sender);
    const bool has_left = peer && peer->left;
    pthread_mutex_unlock(&oob->lock);
    return has_left && peer->address != header->address;
}

ost_status ost_oob_receive(ost_oob *oob, const void *bytes, size_t length, ost_error *error)
{
    ost_oob_header header = {0};
    if (length >= sizeof header)
        memcpy(&header, bytes, sizeof header);
    if (header.protocol == OST_OOB_PROTOCOL && is_for_next_job(oob, &header))
        return OST_OK;
    const size_t body_bytes = length - sizeof header;
    OST_TRY(check_header(oob, &header, error));
    ost_oob_message *message = ost_oob_message_new(oob->settings.rank, header, body_bytes);
    if (!message)
        return ost_fail_memory(error);
    memcpy(message->body, (const char *)bytes + sizeof header, body_bytes);
    if (!has_valid_body(message, oob->settings.size)) {
        free(message);
        return fail_as_unreadable(error);
    }
    if (header.type == OST_OOB_FAILURE && oob->settings.peers)
        ost_peers_take_report(oob->settings.peers, header.tag, header.values[0], header.sender,
                              (const ost_error *)message->body);
    oob->messages_moved++;
    pthread_mutex_lock(&oob->lock);
    const ost_status status = dispatch(oob, message, error);
    pthread_mutex_unlock(&oob->lock);
    if (status == OST_OK && header.type == OST_OOB_PROBE)
        answer_probe(oob, &header);
    if (status == OST_OK && header.type == OST_OOB_QUERY)
        send_root_cause(oob, header.sender, true);
    return status;
}

/* Needs the lock. */
static void queue_for_peer(ost_oob *oob, ost_oob_message *message, int64_t now)
{
    ost_oob_peer *peer = ost_oob_find_or_add_peer(oob, message->recipient);
    if (!peer || peer->left) {
        free(message);
        return;
    }
    ost_oob_queue_push(&peer->held, message);
    peer->unsent = peer->unsent ? peer->unsent : message;
    peer->lookup_began = peer->next_lookup = now;
    if (!peer->busy) {
        peer->next_busy = oob->busy;
        oob->busy = peer;
    }
    peer->busy = true;
}

static ost_status send_to_peer(ost_oob *oob, ost_store_transport *transport, ost_oob_peer *peer,
                               int64_t now, ost_error *error)
{
    if (!peer->heard && now >= peer->next_lookup) {
        uint64_t address;
        OST_TRY(transport->find(transport, peer->rank, &address, error));
        if (address)
            redirect(peer, address);
        /* A silent peer that has an address has most likely just not polled yet. */
        peer->next_lookup =
            now + (address ? 2 * ost_oob_latency(oob) : pause_after(oob, now - peer->lookup_began));
    }
    for (const ost_oob_message *message; peer->address && (message = peer->unsent);) {
        OST_TRY(transport->post(transport, peer->rank, peer->address, &message->header,
                                sizeof message->header + message->body_bytes, error));
        peer->unsent = message->next;
        oob->messages_moved++;
    }
    if (peer->heard) {
        ost_oob_queue_clear(&peer->held);
        peer->busy = false;
    }
    return OST_OK;
}

static ost_status check_claim(ost_oob *oob, ost_store_transport *transport, int64_t now,
                              ost_error *error)
{
    if (now < oob->next_claim_check)
        return OST_OK;
    oob->next_claim_check = now + ROUNDS_PER_CLAIM_CHECK * ost_oob_latency(oob);
    uint64_t address;
    OST_TRY(transport->find(transport, oob->settings.rank, &address, error));
    if (!address)
        return ost_fail(
            error, OST_ERR_BACKEND,
            "rank %d has vanished from the store: it was emptied, or two processes claim that rank",
            oob->settings.rank);
    return address == oob->settings.address ? OST_OK
                                            : fail_as_claimed_twice(oob->settings.rank, error);
}

ost_status ost_oob_progress(ost_oob *oob, ost_store_transport *transport, int64_t now,
                            ost_error *error)
{
    OST_TRY(transport->collect(transport, oob, error));
    pthread_mutex_lock(&oob->lock);
    for (ost_oob_message *message; (message = oob->outbox.first);) {
        oob->outbox.first = message->next;
        queue_for_peer(oob, message, now);
    }
    pthread_mutex_unlock(&oob->lock);
    for (ost_oob_peer **place = &oob->busy, *peer; (peer = *place);) {
        OST_TRY(send_to_peer(oob, transport, peer, now, error));
        if (peer->busy)
            place = &peer->next_busy;
        else
            *place = peer->next_busy;
    }
    return check_claim(oob, transport, now, error);
}

/* Returns whether the channel is closing. */
static bool sleep_until(ost_oob *oob, int64_t until)
{
    const struct timespec deadline = ost_timespec(until);
    pthread_mutex_lock(&oob->lock);
    if (!oob->outbox.first && !oob->closing)
        pthread_cond_timedwait(&oob->wake, &oob->lock, &deadline);
    const bool closing = oob->closing;
    pthread_mutex_unlock(&oob->lock);
    return closing;
}

static bool are_all_node_local(const ost_oob_settings *own)
{
    int32_t rank = 0;
    while (own->peers && rank < own->size && ost_peers_bell(own->peers, rank))
        rank++;
    return rank == own->size;
}

void ost_oob_thread_run(ost_oob *oob, ost_store_transport *transport)
{
    ost_peers *peers = oob->settings.peers;
    ost_error error;
    ost_status status = OST_OK;
    for (int64_t active_at = ost_now(), closing = false; status == OST_OK && !closing;) {
        closing = sleep_until(oob, ost_now() + pause_after(oob, ost_now() - active_at));
        if (transport->is_fallback && are_all_node_local(&oob->settings))
            break;
        const uint64_t moved = oob->messages_moved;
        if ((status = ost_oob_progress(oob, transport, ost_now(), &error)) != OST_OK) {
            pthread_mutex_lock(&oob->lock);
            oob->fault = error;
            pthread_mutex_unlock(&oob->lock);
        }
        if (oob->messages_moved == moved && status == OST_OK)
            continue;
        active_at = ost_now();
        if (peers)
            ost_bell_ring(ost_peers_bell(peers, oob->settings.rank));
    }
    answer_wrong_size(oob, transport);
}
