/* The state of the OOB channel, for oob.c and oob_thread.c alone. */
#ifndef OST_BOOTSTRAP_OOB_STATE_H
#define OST_BOOTSTRAP_OOB_STATE_H

#include <pthread.h>

#include "bootstrap/oob.h"

/* Changes with the header, or with the meaning of any message. */
enum { OST_OOB_PROTOCOL = 5, OST_OOB_BUCKETS = 128 };

typedef struct {
    ost_oob_message *first, *last;
} ost_oob_queue;

/* A rank that this one has written to or heard from. */
typedef struct ost_oob_peer {
    /* Under the channel's lock. */
    struct ost_oob_peer *next_in_bucket;
    int32_t rank;
    uint64_t host;
    bool heard, left;
    ost_root_cause *root_cause; /* or NULL */
    int64_t root_cause_at, queried_at;

    /* The OOB thread's. */
    struct ost_oob_peer *next_busy;
    bool busy;        /* `held` is not empty */
    uint64_t address; /* 0 until one is found; a guess until the rank is heard */
    ost_oob_queue held;
    ost_oob_message *unsent; /* the first of `held` that has not gone to `address` */
    int64_t lookup_began, next_lookup;
} ost_oob_peer;

struct ost_oob {
    ost_oob_settings settings;

    pthread_mutex_t lock; /* no other is taken while it is held */
    pthread_cond_t wake;
    ost_oob_queue outbox, inbox[OST_OOB_BUCKETS];
    ost_oob_peer *known_peers[OST_OOB_BUCKETS];
    ost_progress_counters *counters;
    uint64_t tags_made;
    bool closing;
    ost_error fault; /* its status is OST_OK while there is none */

    /* The OOB thread's. */
    ost_oob_peer *busy;
    int64_t next_claim_check;
    uint64_t messages_moved;
    ost_oob_header
        wrong_size; /* of a message that gave the job another size; else its address is 0 */
};

static inline void ost_oob_queue_push(ost_oob_queue *queue, ost_oob_message *message)
{
    message->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = message;
    queue->last = message;
}

void ost_oob_queue_clear(ost_oob_queue *queue);

/* Fills in the sender's part of the header. */
void ost_oob_fill_header(const ost_oob *oob, ost_oob_header *header);

/* These need the lock. */

/* NULL if memory is short, which fails the channel. */
ost_oob_peer *ost_oob_find_or_add_peer(ost_oob *oob, int32_t rank);
/* As ost_oob_post. */
void ost_oob_enqueue(ost_oob *oob, ost_oob_message *message);

#endif
