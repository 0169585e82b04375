/* An office's contents, for office.c and clerk.c alone. */
#ifndef OST_CORE_REMOTE_OFFICE_STATE_H
#define OST_CORE_REMOTE_OFFICE_STATE_H

#include <pthread.h>

#include "core/remote/office.h"

/* Changes with the envelope, or with any letter's meaning. */
enum { OST_LETTER_PROTOCOL = 4, OST_OFFICE_BUCKETS = 128 };

typedef struct {
    ost_letter *first, *last;
} ost_tray;

/* A rank that this one has written to or heard from. */
typedef struct ost_contact {
    /* Under the office's lock. */
    struct ost_contact *next_in_bucket;
    int32_t rank;
    uint64_t host;
    bool heard, left;
    ost_lead *lead; /* or NULL */
    int64_t lead_at, inquired_at;

    /* The clerk's. */
    struct ost_contact *next_busy;
    bool busy;        /* `held` is not empty */
    uint64_t address; /* 0 until one is found; a guess until the rank is heard */
    ost_tray held;
    ost_letter *unsent; /* the first of `held` that has not gone to `address` */
    int64_t sought_since, next_look;
} ost_contact;

struct ost_office {
    ost_office_settings settings;

    pthread_mutex_t lock; /* no other is taken while it is held */
    pthread_cond_t wake;
    ost_tray outbox, inbox[OST_OFFICE_BUCKETS];
    ost_contact *contacts[OST_OFFICE_BUCKETS];
    ost_presence *presences;
    uint64_t subjects_made;
    bool closing;
    ost_error fault; /* its status is OST_OK while there is none */

    /* The clerk's. */
    ost_contact *busy;
    int64_t next_claim_check;
    uint64_t letters_moved;
    ost_envelope misfit; /* of a letter that gave the job another size; else its address is 0 */
};

static inline void ost_tray_add(ost_tray *tray, ost_letter *letter)
{
    letter->next = NULL;
    *(tray->first ? &tray->last->next : &tray->first) = letter;
    tray->last = letter;
}

void ost_tray_empty(ost_tray *tray);

/* Fills in what the office does. */
void ost_office_stamp(const ost_office *office, ost_envelope *envelope);

/* These need the lock. */

/* Makes the contact if there is none. NULL if memory is short, which fails the office. */
ost_contact *ost_office_contact(ost_office *office, int32_t rank);
/* As ost_office_post. */
void ost_office_queue(ost_office *office, ost_letter *letter);

#endif
