/* Letters between ranks that may be on different hosts, carried by whatever the job borrows for it.
 *
 * Each run of a rank has a mailbox at a fresh random address, which it publishes. A sender looks
 * the address up, and keeps its letters until the rank answers, in case it found one that an
 * earlier run left. So nothing old is ever delivered. Letters from one sender arrive in order.
 *
 * Every call here is thread-safe and touches memory only; clerk.h moves the letters. */
#ifndef OST_CORE_REMOTE_OFFICE_H
#define OST_CORE_REMOTE_OFFICE_H

#include "core/history.h"
#include "core/host/peers.h"

typedef struct ost_office ost_office;

typedef enum {
    OST_LETTER_PLAIN, /* kept until ost_office_take asks for its subject */
    OST_LETTER_HELLO,
    OST_LETTER_GOODBYE,
    OST_LETTER_FAILURE, /* subject: the group; first value: its count of endings; body: the cause */
    OST_LETTER_QUESTION, /* subject: a presence's; values: see ost_question_for */
    OST_LETTER_INQUIRY,  /* asks for a lead, and has it pursued */
    OST_LETTER_LEAD,     /* body: the trail from its sender */
} ost_letter_type;

/* What travels: this, and the body right behind it. */
typedef struct {
    /* The office fills these in. */
    uint32_t protocol;
    int32_t sender, job_size;
    uint64_t address, host;

    uint64_t type, subject, values[3];
} ost_envelope;

/* One allocation; free() it. */
typedef struct ost_letter {
    struct ost_letter *next;
    int32_t recipient;
    size_t body_bytes;
    ost_envelope envelope;
    char body[];
} ost_letter;

/* How far this rank has come on one link, for the office to tell whoever asks. An answer's first
 * value is 0 if there is no such link, and else 1 plus the calls made in the lane. Its body is
 * an ost_excerpt if the lane has a history. */
typedef struct ost_presence {
    struct ost_presence *next;
    uint64_t subject;
    _Atomic uint64_t calls[2];
    const ost_history *_Atomic histories[2];
    _Atomic int64_t asked_at;
    _Atomic uint64_t held_back; /* the number of a collective that awaits its turn, or 0 */
} ost_presence;

/* One who has not made call `number` in that lane sends a lead before its answer, which has the
 * subject `reply` and `tag` as its second value. */
static inline ost_envelope ost_question_for(const ost_presence *presence, bool lane,
                                            uint64_t number, uint64_t reply, uint64_t tag)
{
    return (ost_envelope){.type = OST_LETTER_QUESTION,
                          .subject = presence->subject,
                          .values = {reply, 2 * number + lane, tag}};
}

typedef struct {
    int32_t rank, size;
    uint64_t address, host;
    bool all_started; /* every rank has a mailbox already */
    ost_peers *peers; /* gets the reports of failures, and has the bell to ring; may be NULL */
} ost_office_settings;

OST_CHECKED ost_status ost_office_open(ost_office **opened, const ost_office_settings *settings,
                                       ost_error *error);
/* Has the clerk say goodbye, send what it can and stop. */
void ost_office_close(ost_office *office);
/* The clerk must have stopped. */
void ost_office_free(ost_office *office);

/* A letter whose body is still to be written, or NULL. */
ost_letter *ost_letter_new(int32_t recipient, ost_envelope envelope, size_t body_bytes);
/* Takes over the letter. If it is NULL, the office fails for want of memory. */
void ost_office_post(ost_office *office, ost_letter *letter);
void ost_office_send(ost_office *office, int32_t recipient, ost_envelope envelope, const void *body,
                     size_t body_bytes);

/* The oldest plain letter on that subject whose last value is below `limit`, or NULL. */
ost_letter *ost_office_take_below(ost_office *office, uint64_t subject, uint64_t limit);

static inline ost_letter *ost_office_take(ost_office *office, uint64_t subject)
{
    return ost_office_take_below(office, subject, UINT64_MAX);
}

/* A subject that no rank of the job has used or will think of. */
uint64_t ost_office_new_subject(ost_office *office);

/* False until that rank has been heard from. The first such call greets it. */
bool ost_office_find_host(ost_office *office, int32_t rank, uint64_t *host);
/* Whether the rank has shut down. All its letters have come by then. It tells those that it has
 * heard from, and in a small job that has `all_started`, everyone. */
bool ost_office_saw_leave(ost_office *office, int32_t rank);

/* The lead that the rank has sent lately, or before it left. */
bool ost_office_find_lead(ost_office *office, int32_t rank, ost_lead *lead);
/* Asks for a newer one, unless that has just been done. */
void ost_office_inquire(ost_office *office, int32_t rank);
/* Sends this rank's to all that it has heard from. */
void ost_office_tell_contacts(ost_office *office, const ost_lead *lead);

void ost_office_list(ost_office *office, ost_presence *presence);
/* Harmless if it is not listed. */
void ost_office_unlist(ost_office *office, const ost_presence *presence);

/* The longest that a running rank leaves its mailbox unread. */
int64_t ost_office_latency(const ost_office *office);

/* OST_ERR_BACKEND if letters have stopped for good. */
OST_CHECKED ost_status ost_office_check(ost_office *office, ost_error *error);

#endif
