/* Letters between ranks that may be on different hosts, carried by whatever the job borrows for it.
 *
 * Each run of a rank has a mailbox at a fresh random address, which it publishes. A sender looks
 * the address up, and keeps its letters until the rank answers, in case it found one that an
 * earlier run left. So nothing old is ever delivered. Letters from one sender arrive in order.
 *
 * Every call here is thread-safe and touches memory only; oob_thread.h moves the letters. */
#ifndef OST_BOOTSTRAP_OOB_H
#define OST_BOOTSTRAP_OOB_H

#include "bootstrap/peers.h"
#include "op/history.h"

typedef struct ost_oob ost_oob;

typedef enum {
    OST_OOB_DATA, /* kept until ost_oob_take asks for its subject */
    OST_OOB_HELLO,
    OST_OOB_DISCONNECT,
    OST_OOB_FAILURE,    /* subject: the group; first value: its count of endings; body: the cause */
    OST_OOB_PROBE,      /* subject: a presence's; values: see ost_oob_probe_header */
    OST_OOB_QUERY,      /* asks for a lead, and has it pursued */
    OST_OOB_ROOT_CAUSE, /* body: the trail from its sender */
} ost_oob_type;

/* What travels: this, and the body right behind it. */
typedef struct {
    /* The office fills these in. */
    uint32_t protocol;
    int32_t sender, job_size;
    uint64_t address, host;

    uint64_t type, tag, values[3];
} ost_oob_header;

/* One allocation; free() it. */
typedef struct ost_oob_message {
    struct ost_oob_message *next;
    int32_t recipient;
    size_t body_bytes;
    ost_oob_header header;
    char body[];
} ost_oob_message;

/* How far this rank has come on one link, for the office to tell whoever asks. An answer's first
 * value is 0 if there is no such link, and else 1 plus the calls made in the lane. Its body is
 * an ost_excerpt if the lane has a history. */
typedef struct ost_progress_counters {
    struct ost_progress_counters *next;
    uint64_t tag;
    _Atomic uint64_t calls[2];
    const ost_history *_Atomic histories[2];
    _Atomic int64_t asked_at;
    _Atomic uint64_t awaiting_order; /* the number of a collective that awaits its turn, or 0 */
} ost_progress_counters;

/* One who has not made call `number` in that lane sends a lead before its answer, which has the
 * subject `reply` and `tag` as its second value. */
static inline ost_oob_header ost_oob_probe_header(const ost_progress_counters *counters, bool lane,
                                                  uint64_t number, uint64_t reply, uint64_t tag)
{
    return (ost_oob_header){
        .type = OST_OOB_PROBE, .tag = counters->tag, .values = {reply, 2 * number + lane, tag}};
}

typedef struct ost_oob_settings {
    int32_t rank, size;
    uint64_t address, host;
    bool all_started; /* every rank has a mailbox already */
    ost_peers *peers; /* gets the reports of failures, and has the bell to ring; may be NULL */
    /* Follows the wait chain from this rank, for a peer that asks. No lock is held. */
    void (*find_root_cause)(ost_oob *oob, const struct ost_oob_settings *own, bool queries_remote,
                            ost_root_cause *found);
} ost_oob_settings;

OST_CHECKED ost_status ost_oob_open(ost_oob **opened, const ost_oob_settings *settings,
                                    ost_error *error);
/* Has the clerk say goodbye, send what it can and stop. */
void ost_oob_close(ost_oob *oob);
/* The clerk must have stopped. */
void ost_oob_free(ost_oob *oob);

/* A letter whose body is still to be written, or NULL. */
ost_oob_message *ost_oob_message_new(int32_t recipient, ost_oob_header header, size_t body_bytes);
/* Takes over the letter. If it is NULL, the office fails for want of memory. */
void ost_oob_post(ost_oob *oob, ost_oob_message *message);
void ost_oob_send(ost_oob *oob, int32_t recipient, ost_oob_header header, const void *body,
                  size_t body_bytes);

/* The oldest plain letter on that subject whose last value is below `limit`, or NULL. */
ost_oob_message *ost_oob_take_below(ost_oob *oob, uint64_t tag, uint64_t limit);

static inline ost_oob_message *ost_oob_take(ost_oob *oob, uint64_t tag)
{
    return ost_oob_take_below(oob, tag, UINT64_MAX);
}

/* A subject that no rank of the job has used or will think of. */
uint64_t ost_oob_new_tag(ost_oob *oob);

/* False until that rank has been heard from. The first such call greets it. */
bool ost_oob_find_host(ost_oob *oob, int32_t rank, uint64_t *host);
/* Whether the rank has shut down. All its letters have come by then. It tells those that it has
 * heard from, and in a small job that has `all_started`, everyone. */
bool ost_oob_peer_has_left(ost_oob *oob, int32_t rank);

/* The lead that the rank has sent lately, or before it left. */
bool ost_oob_find_lead(ost_oob *oob, int32_t rank, ost_root_cause *lead);
/* Asks for a newer one, unless that has just been done. */
void ost_oob_query_root_cause(ost_oob *oob, int32_t rank);
/* Sends this rank's to all that it has heard from. */
void ost_oob_announce_root_cause(ost_oob *oob, const ost_root_cause *lead);

void ost_oob_register_counters(ost_oob *oob, ost_progress_counters *counters);
/* Harmless if it is not listed. */
void ost_oob_unregister_counters(ost_oob *oob, const ost_progress_counters *counters);

/* The longest that a running rank leaves its mailbox unread. */
int64_t ost_oob_latency(const ost_oob *oob);

/* OST_ERR_BACKEND if letters have stopped for good. */
OST_CHECKED ost_status ost_oob_check(ost_oob *oob, ost_error *error);

#endif
