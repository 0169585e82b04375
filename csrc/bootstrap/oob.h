/* The out-of-band (OOB) channel: control messages between ranks on any hosts, carried by the job's
 * store or by MPI.
 *
 * Each run of a rank has a mailbox at a fresh random address, which it publishes. A sender looks
 * the address up, and keeps its messages until the rank answers, in case the address was left by an
 * earlier run. So no stale message is ever delivered. Messages from one sender arrive in order.
 *
 * Every call here is thread-safe and touches only memory. The OOB thread (oob_thread.h) sends and
 * receives. */
#ifndef OST_BOOTSTRAP_OOB_H
#define OST_BOOTSTRAP_OOB_H

#include "bootstrap/peers.h"
#include "op/history.h"

typedef struct ost_oob ost_oob;

typedef enum {
    OST_OOB_DATA, /* kept until ost_oob_take asks for its tag */
    OST_OOB_HELLO,
    OST_OOB_DISCONNECT,
    OST_OOB_FAILURE,    /* tag: the group; first value: its epoch; body: the cause */
    OST_OOB_PROBE,      /* tag: a link's; values: see ost_oob_probe_header */
    OST_OOB_QUERY,      /* asks for a root cause, with further queries if need be */
    OST_OOB_ROOT_CAUSE, /* body: the end of its sender's wait chain */
} ost_oob_type;

/* This header is sent with the body right behind it. */
typedef struct {
    /* ost_oob_post fills these in. */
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

/* How far this rank has come on one link. The OOB thread replies to status probes from it. A
 * reply's first value is 0 if there is no such link, and else 1 plus the calls made in the lane.
 * Its body is an ost_excerpt if the lane has a history. */
typedef struct ost_progress_counters {
    struct ost_progress_counters *next;
    uint64_t tag;
    _Atomic uint64_t calls[2];
    const ost_history *_Atomic histories[2];
    _Atomic int64_t asked_at;
    _Atomic uint64_t awaiting_order; /* a collective that ordering.h holds back, or 0 */
} ost_progress_counters;

/* A status probe. A rank that has not made call `number` in that lane sends its root cause before
 * its reply. The reply has `reply_tag`, and `member` as its second value. */
static inline ost_oob_header ost_oob_probe_header(const ost_progress_counters *counters, bool lane,
                                                  uint64_t number, uint64_t reply_tag,
                                                  uint64_t member)
{
    return (ost_oob_header){.type = OST_OOB_PROBE,
                            .tag = counters->tag,
                            .values = {reply_tag, 2 * number + lane, member}};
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
/* Has the OOB thread send the disconnect messages and whatever else it can, and then stop. */
void ost_oob_close(ost_oob *oob);
/* The OOB thread must have stopped. */
void ost_oob_free(ost_oob *oob);

/* A message whose body is still to be written, or NULL. */
ost_oob_message *ost_oob_message_new(int32_t recipient, ost_oob_header header, size_t body_bytes);
/* Takes over the message. If it is NULL, the channel fails with OST_ERR_MEMORY. */
void ost_oob_post(ost_oob *oob, ost_oob_message *message);
void ost_oob_send(ost_oob *oob, int32_t recipient, ost_oob_header header, const void *body,
                  size_t body_bytes);

/* The oldest OST_OOB_DATA message with that tag whose last value is below `limit`, or NULL. */
ost_oob_message *ost_oob_take_below(ost_oob *oob, uint64_t tag, uint64_t limit);

static inline ost_oob_message *ost_oob_take(ost_oob *oob, uint64_t tag)
{
    return ost_oob_take_below(oob, tag, UINT64_MAX);
}

/* A tag that is unique in the job. */
uint64_t ost_oob_new_tag(ost_oob *oob);

/* False until a message from that rank has arrived. The first such call sends it a hello. */
bool ost_oob_find_host(ost_oob *oob, int32_t rank, uint64_t *host);
/* Whether the rank has shut down. All its messages have arrived by then. A rank that shuts down
 * tells the ranks that it has heard from, and in a small job that has `all_started`, every rank. */
bool ost_oob_peer_has_left(ost_oob *oob, int32_t rank);

/* The root cause that the rank has sent lately, or before it left. */
bool ost_oob_find_root_cause(ost_oob *oob, int32_t rank, ost_root_cause *root_cause);
/* Asks the rank for a newer root cause, unless that has just been done. */
void ost_oob_query_root_cause(ost_oob *oob, int32_t rank);
/* Sends this rank's root cause to every rank that it has heard from. */
void ost_oob_announce_root_cause(ost_oob *oob, const ost_root_cause *root_cause);

void ost_oob_register_counters(ost_oob *oob, ost_progress_counters *counters);
/* Harmless if they are not registered. */
void ost_oob_unregister_counters(ost_oob *oob, const ost_progress_counters *counters);

/* The longest that a running rank leaves its mailbox unread. */
int64_t ost_oob_latency(const ost_oob *oob);

/* OST_ERR_BACKEND if the channel has failed for good. */
OST_CHECKED ost_status ost_oob_check(ost_oob *oob, ost_error *error);

#endif
