#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/thread.h"
#include "bootstrap/oob_state.h"

/* Idle ranks poll more rarely in a larger job, so that they never swamp a store. */
static const int64_t LEAST_LATENCY = 50 * OST_MILLISECOND, MOST_LATENCY = 2 * OST_SECOND;
static const int64_t LATENCY_PER_RANK = 200 * OST_MICROSECOND;
static const int64_t ROOT_CAUSE_LIFETIME = 10 * OST_SECOND;
enum { SMALL_JOB = 128 };

ost_status ost_oob_open(ost_oob **opened, const ost_oob_settings *settings, ost_error *error)
{
    ost_oob *oob = *opened = calloc(1, sizeof *oob);
    if (!oob)
        return ost_fail_memory(error);
    oob->settings = *settings;
    pthread_mutex_init(&oob->lock, NULL);
    ost_condition_init(&oob->wake);
    return OST_OK;
}

void ost_oob_queue_clear(ost_oob_queue *queue)
{
    for (ost_oob_message *message; (message = queue->first); free(message))
        queue->first = message->next;
}

void ost_oob_close(ost_oob *oob)
{
    pthread_mutex_lock(&oob->lock);
    const ost_oob_header disconnect = {.type = OST_OOB_DISCONNECT};
    const ost_oob_settings *own = &oob->settings;
    const bool to_all = own->all_started && own->size <= SMALL_JOB;
    for (int32_t rank = 0; to_all && rank < own->size; rank++)
        if (rank != own->rank)
            ost_oob_find_or_add_peer(oob, rank);
    for (size_t i = 0; i < OST_OOB_BUCKETS; i++)
        for (const ost_oob_peer *each = oob->known_peers[i]; each; each = each->next_in_bucket)
            if (each->heard || to_all)
                ost_oob_enqueue(oob, ost_oob_message_new(each->rank, disconnect, 0));
    oob->closing = true;
    pthread_cond_signal(&oob->wake);
    pthread_mutex_unlock(&oob->lock);
}

void ost_oob_free(ost_oob *oob)
{
    ost_oob_queue_clear(&oob->outbox);
    for (size_t i = 0; i < OST_OOB_BUCKETS; i++) {
        ost_oob_queue_clear(&oob->inbox[i]);
        for (ost_oob_peer *each; (each = oob->known_peers[i]); free(each)) {
            oob->known_peers[i] = each->next_in_bucket;
            ost_oob_queue_clear(&each->held);
            free(each->root_cause);
        }
    }
    free(oob);
}

static ost_oob_peer **find_peer(ost_oob *oob, int32_t rank)
{
    ost_oob_peer **place = &oob->known_peers[ost_hash_mix((uint64_t)rank) % OST_OOB_BUCKETS];
    while (*place && (*place)->rank != rank)
        place = &(*place)->next_in_bucket;
    return place;
}

ost_oob_peer *ost_oob_find_or_add_peer(ost_oob *oob, int32_t rank)
{
    ost_oob_peer **place = find_peer(oob, rank);
    if (*place)
        return *place;
    if ((*place = calloc(1, sizeof **place)))
        (*place)->rank = rank;
    else
        ost_error_set(&oob->fault, OST_ERR_MEMORY, "out of memory");
    return *place;
}

ost_oob_message *ost_oob_message_new(int32_t recipient, ost_oob_header header, size_t body_bytes)
{
    ost_oob_message *message = malloc(sizeof *message + body_bytes);
    if (!message)
        return NULL;
    memset(message, 0, sizeof *message);
    message->recipient = recipient;
    message->body_bytes = body_bytes;
    message->header = header;
    return message;
}

void ost_oob_fill_header(const ost_oob *oob, ost_oob_header *header)
{
    header->protocol = OST_OOB_PROTOCOL;
    header->sender = oob->settings.rank;
    header->job_size = oob->settings.size;
    header->address = oob->settings.address;
    header->host = oob->settings.host;
}

void ost_oob_enqueue(ost_oob *oob, ost_oob_message *message)
{
    if (!message)
        ost_error_set(&oob->fault, OST_ERR_MEMORY, "out of memory");
    if (!message || oob->fault.status != OST_OK) {
        free(message);
        return;
    }
    ost_oob_fill_header(oob, &message->header);
    ost_oob_queue_push(&oob->outbox, message);
    pthread_cond_signal(&oob->wake);
}

void ost_oob_post(ost_oob *oob, ost_oob_message *message)
{
    pthread_mutex_lock(&oob->lock);
    ost_oob_enqueue(oob, message);
    pthread_mutex_unlock(&oob->lock);
}

static ost_oob_message *write_message(int32_t recipient, ost_oob_header header, const void *body,
                                      size_t body_bytes)
{
    ost_oob_message *message = ost_oob_message_new(recipient, header, body_bytes);
    if (message && body_bytes > 0)
        memcpy(message->body, body, body_bytes);
    return message;
}

void ost_oob_send(ost_oob *oob, int32_t recipient, ost_oob_header header, const void *body,
                  size_t body_bytes)
{
    ost_oob_post(oob, write_message(recipient, header, body, body_bytes));
}

ost_oob_message *ost_oob_take_below(ost_oob *oob, uint64_t tag, uint64_t limit)
{
    pthread_mutex_lock(&oob->lock);
    ost_oob_queue *queue = &oob->inbox[tag % OST_OOB_BUCKETS];
    ost_oob_message *before = NULL, *message = queue->first;
    for (; message && (message->header.tag != tag || message->header.values[2] >= limit);
         message = message->next)
        before = message;
    if (message)
        *(before ? &before->next : &queue->first) = message->next;
    if (message && queue->last == message)
        queue->last = before;
    pthread_mutex_unlock(&oob->lock);
    return message;
}

uint64_t ost_oob_new_tag(ost_oob *oob)
{
    pthread_mutex_lock(&oob->lock);
    const uint64_t count = ++oob->tags_made;
    pthread_mutex_unlock(&oob->lock);
    return ost_hash_add(ost_hash_add(oob->settings.address, (uint64_t)oob->settings.rank), count);
}

bool ost_oob_find_host(ost_oob *oob, int32_t rank, uint64_t *host)
{
    pthread_mutex_lock(&oob->lock);
    const ost_oob_peer *peer = *find_peer(oob, rank);
    const bool heard = peer && peer->heard;
    if (heard)
        *host = peer->host;
    else if (!peer && ost_oob_find_or_add_peer(oob, rank))
        ost_oob_enqueue(oob, ost_oob_message_new(rank, (ost_oob_header){.type = OST_OOB_HELLO}, 0));
    pthread_mutex_unlock(&oob->lock);
    return heard;
}

bool ost_oob_peer_has_left(ost_oob *oob, int32_t rank)
{
    pthread_mutex_lock(&oob->lock);
    const ost_oob_peer *peer = *find_peer(oob, rank);
    const bool left = peer && peer->left;
    pthread_mutex_unlock(&oob->lock);
    return left;
}

bool ost_oob_find_root_cause(ost_oob *oob, int32_t rank, ost_root_cause *root_cause)
{
    pthread_mutex_lock(&oob->lock);
    const ost_oob_peer *peer = *find_peer(oob, rank);
    const bool found = peer && peer->root_cause &&
                       (peer->left || ost_now() - peer->root_cause_at < ROOT_CAUSE_LIFETIME);
    if (found)
        *root_cause = *peer->root_cause;
    pthread_mutex_unlock(&oob->lock);
    return found;
}

void ost_oob_query_root_cause(ost_oob *oob, int32_t rank)
{
    const int64_t now = ost_now();
    pthread_mutex_lock(&oob->lock);
    ost_oob_peer *peer = *find_peer(oob, rank);
    if (peer && now - peer->queried_at > 2 * ost_oob_latency(oob)) {
        peer->queried_at = now;
        ost_oob_enqueue(oob, ost_oob_message_new(rank, (ost_oob_header){.type = OST_OOB_QUERY}, 0));
    }
    pthread_mutex_unlock(&oob->lock);
}

void ost_oob_announce_root_cause(ost_oob *oob, const ost_root_cause *root_cause)
{
    const ost_oob_header header = {.type = OST_OOB_ROOT_CAUSE};
    pthread_mutex_lock(&oob->lock);
    for (size_t i = 0; i < OST_OOB_BUCKETS; i++)
        for (const ost_oob_peer *each = oob->known_peers[i]; each; each = each->next_in_bucket)
            if (each->heard)
                ost_oob_enqueue(oob,
                                write_message(each->rank, header, root_cause, sizeof *root_cause));
    pthread_mutex_unlock(&oob->lock);
}

void ost_oob_register_counters(ost_oob *oob, ost_progress_counters *counters)
{
    pthread_mutex_lock(&oob->lock);
    counters->next = oob->counters;
    oob->counters = counters;
    pthread_mutex_unlock(&oob->lock);
}

void ost_oob_unregister_counters(ost_oob *oob, const ost_progress_counters *counters)
{
    pthread_mutex_lock(&oob->lock);
    ost_progress_counters **place = &oob->counters;
    while (*place && *place != counters)
        place = &(*place)->next;
    if (*place)
        *place = counters->next;
    pthread_mutex_unlock(&oob->lock);
}

int64_t ost_oob_latency(const ost_oob *oob)
{
    const int64_t latency = oob->settings.size * LATENCY_PER_RANK;
    return latency < LEAST_LATENCY  ? LEAST_LATENCY
           : latency > MOST_LATENCY ? MOST_LATENCY
                                    : latency;
}

ost_status ost_oob_check(ost_oob *oob, ost_error *error)
{
    pthread_mutex_lock(&oob->lock);
    const ost_status status = oob->fault.status;
    if (status != OST_OK)
        *error = oob->fault;
    pthread_mutex_unlock(&oob->lock);
    return status;
}
