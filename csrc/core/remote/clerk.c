#include "core/remote/clerk.h"

#include <stdlib.h>
#include <string.h>

#include "core/clock.h"
#include "core/remote/office_state.h"
#include "core/watch/trail.h"

static const int64_t SHORTEST_PAUSE = 200 * OST_MICROSECOND;
enum { ROUNDS_PER_CLAIM_CHECK = 10 };

_Static_assert(offsetof(ost_letter, body) == offsetof(ost_letter, envelope) + sizeof(ost_envelope),
               "a letter is sent from where it lies");

/* A small share of the time that has passed to no purpose. */
static int64_t pause_after(const ost_office *office, int64_t idle)
{
    const int64_t pause = SHORTEST_PAUSE + idle / 4, most = ost_office_latency(office);
    return pause < most ? pause : most;
}

static ost_status fail_as_claimed_twice(int32_t rank, ost_error *error)
{
    return ost_fail(error, OST_ERR_BACKEND,
                    "two processes claim rank %d of this job; give each process its own rank, and "
                    "each job its own ORTHOSTRAT_STORE",
                    rank);
}

static void redirect(ost_contact *contact, uint64_t address)
{
    if (address == contact->address)
        return;
    contact->address = address;
    contact->unsent = contact->held.first;
}

static ost_status fail_as_unreadable(ost_error *error)
{
    return ost_fail(error, OST_ERR_BACKEND,
                    "a peer runs a version of orthostrat that this one cannot talk to");
}

static ost_status check_envelope(ost_office *office, const ost_envelope *envelope, ost_error *error)
{
    const ost_office_settings *own = &office->settings;
    if (envelope->protocol != OST_LETTER_PROTOCOL)
        return fail_as_unreadable(error);
    if (envelope->job_size == own->size && envelope->sender >= 0 && envelope->sender < own->size)
        return OST_OK;
    office->misfit = *envelope;
    return ost_fail(error, OST_ERR_BACKEND,
                    "rank %d was told that the job has %d ranks, and rank %d that it has %d",
                    envelope->sender, envelope->job_size, own->rank, own->size);
}

/* Any letter shows it the same disagreement, where it would otherwise wait for an answer. */
static void answer_misfit(const ost_office *office, ost_carrier *carrier)
{
    ost_envelope hello = {.type = OST_LETTER_HELLO};
    ost_office_stamp(office, &hello);
    if (office->misfit.address)
        carrier->post(carrier, office->misfit.sender, office->misfit.address, &hello, sizeof hello,
                      &(ost_error){0});
}

static void send_lead(ost_office *office, int32_t recipient, bool pursues)
{
    const ost_tracker tracker = {.peers = office->settings.peers,
                                 .office = office,
                                 .own = office->settings.rank,
                                 .pursues = pursues};
    ost_lead lead;
    ost_trail_offer(&tracker, &lead);
    ost_office_send(office, recipient, (ost_envelope){.type = OST_LETTER_LEAD}, &lead, sizeof lead);
}

static void answer(ost_office *office, const ost_envelope *question)
{
    const uint64_t number = question->values[1] / 2, lane = question->values[1] % 2;
    ost_envelope reply = {.subject = question->values[0], .values[1] = question->values[2]};
    ost_excerpt excerpt;
    size_t body_bytes = 0;
    pthread_mutex_lock(&office->lock);
    for (ost_presence *each = office->presences; each; each = each->next) {
        if (each->subject == question->subject) {
            const uint64_t held_back = each->held_back;
            reply.values[0] = held_back ? held_back : 1 + each->calls[lane];
            each->asked_at = ost_now();
            const ost_history *history = each->histories[lane];
            body_bytes = history ? sizeof excerpt : 0;
            if (history)
                ost_history_read(history, number, office->settings.rank, lane, &excerpt);
        }
    }
    pthread_mutex_unlock(&office->lock);
    if (reply.values[0] <= number)
        send_lead(office, question->sender, false);
    ost_office_send(office, question->sender, reply, &excerpt, body_bytes);
}

static bool has_sound_culprits(const int32_t *ranks, int32_t count, int32_t most, int32_t job_size)
{
    bool is_sound = count >= 0 && count <= most;
    for (int32_t i = 0; is_sound && i < count; i++)
        is_sound = ranks[i] >= 0 && ranks[i] < job_size;
    return is_sound;
}

/* A store may hand back anything, and these bodies are used as they are. */
static bool has_sound_body(const ost_letter *letter, int32_t job_size)
{
    const char *body = letter->body;
    if (letter->envelope.type == OST_LETTER_LEAD) {
        const ost_lead *lead = (const ost_lead *)body;
        return letter->body_bytes == sizeof *lead &&
               has_sound_culprits(lead->culprits, lead->culprit_count, OST_LISTED_RANKS,
                                  job_size) &&
               memchr(lead->story, 0, sizeof lead->story) &&
               memchr(lead->strategy_text, 0, sizeof lead->strategy_text);
    }
    const ost_error *cause = (const ost_error *)body;
    return letter->envelope.type != OST_LETTER_FAILURE ||
           (letter->body_bytes == sizeof *cause && cause->status > OST_OK &&
            cause->status <= OST_ERR_INTERRUPTED &&
            has_sound_culprits(cause->culprits, cause->culprit_count, OST_MAX_CULPRITS, job_size) &&
            memchr(cause->message, 0, sizeof cause->message));
}

/* Needs the lock. A lead is only a help, so one that finds no memory is dropped. */
static void keep_lead(ost_contact *contact, const ost_letter *letter)
{
    if (!contact->lead && !(contact->lead = malloc(sizeof *contact->lead)))
        return;
    memcpy(contact->lead, letter->body, sizeof *contact->lead);
    contact->lead_at = ost_now();
}

/* Needs the lock. Takes over `letter`. */
static ost_status sort(ost_office *office, ost_letter *letter, ost_error *error)
{
    const ost_envelope envelope = letter->envelope;
    ost_contact *contact = ost_office_contact(office, envelope.sender);
    const bool is_double = contact && contact->heard && contact->address != envelope.address;
    if (envelope.type == OST_LETTER_LEAD && contact && !is_double)
        keep_lead(contact, letter);
    if (envelope.type == OST_LETTER_PLAIN && !is_double)
        ost_tray_add(&office->inbox[envelope.subject % OST_OFFICE_BUCKETS], letter);
    else
        free(letter);
    if (!contact)
        return ost_fail_memory(error);
    if (is_double)
        return fail_as_claimed_twice(envelope.sender, error);
    const bool is_new = !contact->heard;
    redirect(contact, envelope.address);
    contact->heard = true;
    contact->host = envelope.host;
    contact->left |= envelope.type == OST_LETTER_GOODBYE;
    if (is_new && !contact->busy && envelope.type != OST_LETTER_QUESTION)
        ost_office_queue(
            office, ost_letter_new(contact->rank, (ost_envelope){.type = OST_LETTER_HELLO}, 0));
    return OST_OK;
}

/* A rank that has left may be in its next job already. It keeps these letters until this rank's
 * successor answers. */
static bool is_for_next_job(ost_office *office, const ost_envelope *envelope)
{
    pthread_mutex_lock(&office->lock);
    const ost_contact *contact = ost_office_contact(office, envelope->sender);
    const bool has_left = contact && contact->left;
    pthread_mutex_unlock(&office->lock);
    return has_left && contact->address != envelope->address;
}

ost_status ost_clerk_receive(ost_office *office, const void *bytes, size_t length, ost_error *error)
{
    ost_envelope envelope = {0};
    if (length >= sizeof envelope)
        memcpy(&envelope, bytes, sizeof envelope);
    if (envelope.protocol == OST_LETTER_PROTOCOL && is_for_next_job(office, &envelope))
        return OST_OK;
    const size_t body_bytes = length - sizeof envelope;
    OST_TRY(check_envelope(office, &envelope, error));
    ost_letter *letter = ost_letter_new(office->settings.rank, envelope, body_bytes);
    if (!letter)
        return ost_fail_memory(error);
    memcpy(letter->body, (const char *)bytes + sizeof envelope, body_bytes);
    if (!has_sound_body(letter, office->settings.size)) {
        free(letter);
        return fail_as_unreadable(error);
    }
    if (envelope.type == OST_LETTER_FAILURE && office->settings.peers)
        ost_peers_take_report(office->settings.peers, envelope.subject, envelope.values[0],
                              envelope.sender, (const ost_error *)letter->body);
    office->letters_moved++;
    pthread_mutex_lock(&office->lock);
    const ost_status status = sort(office, letter, error);
    pthread_mutex_unlock(&office->lock);
    if (status == OST_OK && envelope.type == OST_LETTER_QUESTION)
        answer(office, &envelope);
    if (status == OST_OK && envelope.type == OST_LETTER_INQUIRY)
        send_lead(office, envelope.sender, true);
    return status;
}

/* Needs the lock. */
static void hand_to_contact(ost_office *office, ost_letter *letter, int64_t now)
{
    ost_contact *contact = ost_office_contact(office, letter->recipient);
    if (!contact || contact->left) {
        free(letter);
        return;
    }
    ost_tray_add(&contact->held, letter);
    contact->unsent = contact->unsent ? contact->unsent : letter;
    contact->sought_since = contact->next_look = now;
    if (!contact->busy) {
        contact->next_busy = office->busy;
        office->busy = contact;
    }
    contact->busy = true;
}

static ost_status serve_contact(ost_office *office, ost_carrier *carrier, ost_contact *contact,
                                int64_t now, ost_error *error)
{
    if (!contact->heard && now >= contact->next_look) {
        uint64_t address;
        OST_TRY(carrier->find(carrier, contact->rank, &address, error));
        if (address)
            redirect(contact, address);
        /* One that has an address and is silent has most likely just not looked yet. */
        contact->next_look = now + (address ? 2 * ost_office_latency(office)
                                            : pause_after(office, now - contact->sought_since));
    }
    for (const ost_letter *letter; contact->address && (letter = contact->unsent);) {
        OST_TRY(carrier->post(carrier, contact->rank, contact->address, &letter->envelope,
                              sizeof letter->envelope + letter->body_bytes, error));
        contact->unsent = letter->next;
        office->letters_moved++;
    }
    if (contact->heard) {
        ost_tray_empty(&contact->held);
        contact->busy = false;
    }
    return OST_OK;
}

static ost_status check_claim(ost_office *office, ost_carrier *carrier, int64_t now,
                              ost_error *error)
{
    if (now < office->next_claim_check)
        return OST_OK;
    office->next_claim_check = now + ROUNDS_PER_CLAIM_CHECK * ost_office_latency(office);
    uint64_t address;
    OST_TRY(carrier->find(carrier, office->settings.rank, &address, error));
    if (!address)
        return ost_fail(
            error, OST_ERR_BACKEND,
            "rank %d has vanished from the store: it was emptied, or two processes claim that rank",
            office->settings.rank);
    return address == office->settings.address
               ? OST_OK
               : fail_as_claimed_twice(office->settings.rank, error);
}

ost_status ost_clerk_round(ost_office *office, ost_carrier *carrier, int64_t now, ost_error *error)
{
    OST_TRY(carrier->collect(carrier, office, error));
    pthread_mutex_lock(&office->lock);
    for (ost_letter *letter; (letter = office->outbox.first);) {
        office->outbox.first = letter->next;
        hand_to_contact(office, letter, now);
    }
    pthread_mutex_unlock(&office->lock);
    for (ost_contact **place = &office->busy, *contact; (contact = *place);) {
        OST_TRY(serve_contact(office, carrier, contact, now, error));
        if (contact->busy)
            place = &contact->next_busy;
        else
            *place = contact->next_busy;
    }
    return check_claim(office, carrier, now, error);
}

/* Returns whether the office is closing. */
static bool rest(ost_office *office, int64_t until)
{
    const struct timespec deadline = ost_timespec(until);
    pthread_mutex_lock(&office->lock);
    if (!office->outbox.first && !office->closing)
        pthread_cond_timedwait(&office->wake, &office->lock, &deadline);
    const bool closing = office->closing;
    pthread_mutex_unlock(&office->lock);
    return closing;
}

void ost_clerk_serve(ost_office *office, ost_carrier *carrier)
{
    ost_peers *peers = office->settings.peers;
    ost_error error;
    ost_status status = OST_OK;
    for (int64_t active_at = ost_now(), closing = false; status == OST_OK && !closing;) {
        closing = rest(office, ost_now() + pause_after(office, ost_now() - active_at));
        const uint64_t moved = office->letters_moved;
        if ((status = ost_clerk_round(office, carrier, ost_now(), &error)) != OST_OK) {
            pthread_mutex_lock(&office->lock);
            office->fault = error;
            pthread_mutex_unlock(&office->lock);
        }
        if (office->letters_moved == moved && status == OST_OK)
            continue;
        active_at = ost_now();
        if (peers)
            ost_bell_ring(ost_peers_bell(peers, office->settings.rank));
    }
    answer_misfit(office, carrier);
}
